# Generated from crds/emberbox_api by `make generate`. Do not edit.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: emberbox-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: 'true'
rules:
- apiGroups:
  - emberbox.dev
  resources:
  - sandboxes
  - checkpoints
  - sandboxsets
  - sandboxvolumes
  - orphans
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - emberbox.dev
  resources:
  - sandboxsets/scale
  verbs:
  - get
- apiGroups:
  - connect.emberbox.dev
  resources:
  - sandboxes/log
  - checkpoints/log
  - usage
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: emberbox-edit
  labels:
    rbac.authorization.k8s.io/aggregate-to-edit: 'true'
rules:
- apiGroups:
  - emberbox.dev
  resources:
  - sandboxes
  - checkpoints
  - sandboxsets
  - sandboxvolumes
  verbs:
  - create
  - update
  - patch
  - delete
  - deletecollection
- apiGroups:
  - emberbox.dev
  resources:
  - sandboxsets/scale
  verbs:
  - update
  - patch
- apiGroups:
  - emberbox.dev
  resources:
  - orphans
  verbs:
  - patch
- apiGroups:
  - emberbox.dev
  resources:
  - sandboxes
  - checkpoints
  verbs:
  - fork
- apiGroups:
  - connect.emberbox.dev
  resources:
  - sandboxes/exec
  - sandboxes/files
  - sandboxes/portforward
  verbs:
  - get
  - create
- apiGroups:
  - connect.emberbox.dev
  resources:
  - contexts
  verbs:
  - get
  - create
- apiGroups:
  - connect.emberbox.dev
  resources:
  - sandboxes/deadline
  - sandboxes/token
  verbs:
  - create
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: emberbox-e2b
rules:
- apiGroups:
  - emberbox.dev
  resources:
  - sandboxes
  - checkpoints
  verbs:
  - get
  - list
  - watch
  - create
  - delete
  - fork
- apiGroups:
  - emberbox.dev
  resources:
  - checkpoints
  verbs:
  - patch
- apiGroups:
  - emberbox.dev
  resources:
  - sandboxvolumes
  verbs:
  - get
  - list
  - watch
  - create
  - delete
- apiGroups:
  - ''
  resources:
  - namespaces
  verbs:
  - get
- apiGroups:
  - ''
  resources:
  - secrets
  verbs:
  - get
  - create
  - patch
  - update
  resourceNames:
  - emberbox-e2b-secrets
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gateway.emberbox.dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - emberbox.dev
      apiVersions:
      - '*'
      resources:
      - sandboxes
      - checkpoints
      operations:
      - CREATE
      - UPDATE
  variables: []
  validations:
  - expression: oldObject == null || (object.spec == oldObject.spec && object.metadata.?labels == oldObject.metadata.?labels
      && object.metadata.?finalizers == oldObject.metadata.?finalizers && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
      && object.metadata.?annotations.orValue({}).all(name, name in ['emberbox.dev/expires-at', 'emberbox.dev/woken-at',
      'emberbox.dev/woken-for', 'emberbox.dev/renewed-until', 'emberbox.dev/woken-for-default'] || object.metadata.annotations[?name]
      == oldObject.metadata.?annotations[?name]) && oldObject.metadata.?annotations.orValue({}).all(name, name in
      ['emberbox.dev/expires-at', 'emberbox.dev/woken-at', 'emberbox.dev/woken-for', 'emberbox.dev/renewed-until',
      'emberbox.dev/woken-for-default'] || oldObject.metadata.annotations[?name] == object.metadata.?annotations[?name]))
      || authorizer.group('emberbox.dev').resource('sandboxes').namespace(request.namespace).check('create').allowed()
    message: without the RoleBinding emberbox-e2b, the gateway may only move a deadline
    reason: Forbidden
  - expression: 'oldObject == null ? !has(object.spec.files) && !has(object.spec.imagePullSecrets) && object.spec.?env.orValue([]).all(each,
      !has(each.valueFrom)) : object.spec.?env == oldObject.spec.?env && object.spec.?imagePullSecrets == oldObject.spec.?imagePullSecrets'
    message: the gateway may write nothing that reads a Secret
    reason: Forbidden
  - expression: oldObject != null || !has(object.spec.source.template) || (object.spec.source.template.?steps.orValue([]).all(each,
      !has(each.secrets)) && !has(object.spec.source.template.runEntrypoint) && !has(object.spec.source.template.restartPolicy)
      && !has(object.spec.source.template.env) && !has(object.spec.source.template.credentials) && !has(object.spec.source.template.files)
      && !has(object.spec.source.template.user) && !has(object.spec.source.template.workingDir) && !has(object.spec.source.template.readinessProbe)
      && !has(object.spec.source.template.network) && !has(object.spec.source.template.rateLimits) && !has(object.spec.source.template.imagePullSecrets)
      && !has(object.spec.source.template.nodeSelector) && !has(object.spec.source.template.tolerations) && !has(object.spec.source.template.stages)
      && !has(object.spec.source.template.setup) && !has(object.spec.source.template.setupEgress))
    message: the gateway may write a template only of an image, steps with no secrets, and a command
    reason: Forbidden
  - expression: object.spec.?credentials.orValue([]).all(each, !has(each.secretKeyRef) || each.secretKeyRef.name
      == 'emberbox-e2b-secrets' || (oldObject != null && each in oldObject.spec.?credentials.orValue([])))
    message: the gateway may bind no Secret but emberbox-e2b-secrets
    reason: Forbidden
  matchConditions:
  - name: gateway
    expression: request.userInfo.username.matches('^(system:serviceaccount:[^:]+:)?emberbox-gateway$')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gateway.emberbox.dev
spec:
  policyName: gateway.emberbox.dev
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gateway-secret.emberbox.dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - '*'
      resources:
      - secrets
      operations:
      - CREATE
      - UPDATE
  variables: []
  validations:
  - expression: object.type == 'Opaque'
    message: the gateway's Secret must be Opaque
    reason: Forbidden
  matchConditions:
  - name: gateway-secret
    expression: request.userInfo.username.matches('^(system:serviceaccount:[^:]+:)?emberbox-gateway$')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gateway-secret.emberbox.dev
spec:
  policyName: gateway-secret.emberbox.dev
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: operator.emberbox.dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - '*'
      resources:
      - pods
      operations:
      - CREATE
      - UPDATE
      - DELETE
  variables: []
  validations:
  - expression: '''emberbox.dev/guard'' in (oldObject == null ? object : oldObject).metadata.?labels.orValue({})'
    message: the operator may write only guard pods
    reason: Forbidden
  - expression: 'request.operation == ''DELETE'' || (oldObject != null ? object.spec == oldObject.spec : !has(object.spec.volumes)
      && !has(object.spec.initContainers) && !object.spec.?hostNetwork.orValue(false) && !object.spec.?hostPID.orValue(false)
      && !object.spec.?hostIPC.orValue(false) && !object.spec.?automountServiceAccountToken.orValue(true) && object.spec.?securityContext.?runAsNonRoot.orValue(false)
      && object.spec.containers.all(each, each.?command.orValue([]) == [''sleep'', ''infinity''] && !has(each.env)
      && !has(each.envFrom) && !has(each.ports) && !has(each.lifecycle) && !has(each.livenessProbe) && !has(each.readinessProbe)
      && !has(each.startupProbe) && each.?securityContext.?runAsNonRoot.orValue(true) && !each.?securityContext.?allowPrivilegeEscalation.orValue(true)
      && !has(each.securityContext.capabilities.add)))'
    message: a guard pod runs `sleep`, with no privileges, volumes or credentials
    reason: Forbidden
  matchConditions:
  - name: operator
    expression: request.userInfo.username.matches('^(system:serviceaccount:[^:]+:)?emberbox-operator$')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: operator.emberbox.dev
spec:
  policyName: operator.emberbox.dev
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: fork.emberbox.dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - emberbox.dev
      apiVersions:
      - '*'
      resources:
      - sandboxes
      - checkpoints
      - sandboxsets
      operations:
      - CREATE
  variables:
  - name: source
    expression: 'request.kind.kind == ''SandboxSet'' ? object.spec.template.spec.source : object.spec.source'
  validations:
  - expression: '!has(variables.source.sandbox) || authorizer.group(''emberbox.dev'').resource(''sandboxes'').namespace(request.namespace).name(variables.source.sandbox).check(''fork'').allowed()'
    messageExpression: '''a copy of Sandbox '' + string(variables.source.sandbox) + '' has all its memory, so it
      needs the verb fork on sandboxes.emberbox.dev'''
    reason: Forbidden
  - expression: '!has(variables.source.checkpoint) || authorizer.group(''emberbox.dev'').resource(''checkpoints'').namespace(request.namespace).name(variables.source.checkpoint).check(''fork'').allowed()'
    messageExpression: '''a copy of Checkpoint '' + string(variables.source.checkpoint) + '' has all its memory,
      so it needs the verb fork on checkpoints.emberbox.dev'''
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: fork.emberbox.dev
spec:
  policyName: fork.emberbox.dev
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: recover.emberbox.dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - emberbox.dev
      apiVersions:
      - '*'
      resources:
      - sandboxes
      - checkpoints
      operations:
      - CREATE
      - UPDATE
  variables: []
  validations:
  - expression: '!object.metadata.?annotations[?''emberbox.dev/recover''].hasValue() || (oldObject != null && object.metadata.?annotations[?''emberbox.dev/recover'']
      == oldObject.metadata.?annotations[?''emberbox.dev/recover'']) || authorizer.group(''emberbox.dev'').resource(request.resource.resource).namespace(request.namespace).name(object.metadata.name).check(''fork'').allowed()'
    message: to recover data takes the verb fork on the object that gets it
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: recover.emberbox.dev
spec:
  policyName: recover.emberbox.dev
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: recover-in-sets.emberbox.dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - emberbox.dev
      apiVersions:
      - '*'
      resources:
      - sandboxsets
      operations:
      - CREATE
      - UPDATE
  variables: []
  validations:
  - expression: '!object.spec.template.?metadata.?annotations[?''emberbox.dev/recover''].hasValue()'
    message: 'a set''s template cannot have emberbox.dev/recover: use `kubectl sandbox recover`'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: recover-in-sets.emberbox.dev
spec:
  policyName: recover-in-sets.emberbox.dev
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: rewind.emberbox.dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - emberbox.dev
      apiVersions:
      - '*'
      resources:
      - sandboxes
      operations:
      - UPDATE
  variables:
  - name: plural
    expression: 'object.spec.?rewind.?checkpoint.hasValue() ? ''checkpoints'' : ''sandboxes'''
  - name: target
    expression: object.spec.?rewind.?checkpoint.orValue(object.metadata.name)
  validations:
  - expression: '!has(object.spec.rewind) || object.spec.?rewind == oldObject.spec.?rewind || authorizer.group(''emberbox.dev'').resource(variables.plural).namespace(request.namespace).name(variables.target).check(''fork'').allowed()'
    messageExpression: '''this rewind needs the verb fork on '' + variables.plural + ''.emberbox.dev '' + string(variables.target)'
    reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: rewind.emberbox.dev
spec:
  policyName: rewind.emberbox.dev
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: network.emberbox.dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - emberbox.dev
      apiVersions:
      - '*'
      resources:
      - sandboxes
      - checkpoints
      - sandboxsets
      operations:
      - CREATE
      - UPDATE
  variables:
  - name: guest
    expression: 'oldObject != null && oldObject.spec == object.spec ? dyn({}) : request.kind.kind == ''Sandbox''
      ? object.spec : request.kind.kind == ''SandboxSet'' ? object.spec.template.spec : object.spec.source.?template.orValue({})'
  validations:
  - expression: size(variables.guest.?network.orValue({}).filter(name, !(name in ['egress', 'ingress']))) == 0
    messageExpression: '''network has no field '' + string(variables.guest.?network.orValue({}).filter(name, !(name
      in [''egress'', ''ingress'']))[0]) + '': it has egress, ingress'''
    message: network has only the fields egress, ingress
  - expression: size(variables.guest.?network.?egress.orValue({}).filter(name, !(name in ['allowInternetAccess',
      'allowOut', 'denyOut']))) == 0
    messageExpression: '''network.egress has no field '' + string(variables.guest.?network.?egress.orValue({}).filter(name,
      !(name in [''allowInternetAccess'', ''allowOut'', ''denyOut'']))[0]) + '': it has allowInternetAccess, allowOut,
      denyOut'''
    message: network.egress has only the fields allowInternetAccess, allowOut, denyOut
  - expression: size(variables.guest.?network.?ingress.orValue({}).filter(name, !(name in ['allowPublicTraffic',
      'autoResume']))) == 0
    messageExpression: '''network.ingress has no field '' + string(variables.guest.?network.?ingress.orValue({}).filter(name,
      !(name in [''allowPublicTraffic'', ''autoResume'']))[0]) + '': it has allowPublicTraffic, autoResume'''
    message: network.ingress has only the fields allowPublicTraffic, autoResume
  - expression: size(variables.guest.?setupEgress.orValue({}).filter(name, !(name in ['allowInternetAccess', 'allowOut',
      'denyOut']))) == 0
    messageExpression: '''setupEgress has no field '' + string(variables.guest.?setupEgress.orValue({}).filter(name,
      !(name in [''allowInternetAccess'', ''allowOut'', ''denyOut'']))[0]) + '': it has allowInternetAccess, allowOut,
      denyOut'''
    message: setupEgress has only the fields allowInternetAccess, allowOut, denyOut
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: network.emberbox.dev
spec:
  policyName: network.emberbox.dev
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: annotations-of-sandboxes.emberbox.dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - emberbox.dev
      apiVersions:
      - '*'
      resources:
      - sandboxes
      operations:
      - CREATE
      - UPDATE
  variables:
  - name: given
    expression: object.metadata.?annotations.orValue({})
  - name: before
    expression: 'oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})'
  validations:
  - expression: '!(''emberbox.dev/expires-at'' in variables.given) || variables.before[?''emberbox.dev/expires-at''].orValue(null)
      == variables.given[''emberbox.dev/expires-at''] || string(variables.given[''emberbox.dev/expires-at'']).matches(''^[1-9][0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}([.][0-9]{1,9})?(Z|[-+][0-9]{2}:[0-9]{2})$'')
      && !format.datetime().validate(string(variables.given[''emberbox.dev/expires-at''])).hasValue()'
    message: 'metadata.annotations[emberbox.dev/expires-at]: give an RFC 3339 time with its offset, such as 2030-01-31T18:00:00Z'
  - expression: '!(''emberbox.dev/renewed-until'' in variables.given) || variables.before[?''emberbox.dev/renewed-until''].orValue(null)
      == variables.given[''emberbox.dev/renewed-until''] || string(variables.given[''emberbox.dev/renewed-until'']).matches(''^[1-9][0-9]{3}-[0-9]{2}-[0-9]{2}T[0-9]{2}:[0-9]{2}:[0-9]{2}([.][0-9]{1,9})?(Z|[-+][0-9]{2}:[0-9]{2})$'')
      && !format.datetime().validate(string(variables.given[''emberbox.dev/renewed-until''])).hasValue()'
    message: 'metadata.annotations[emberbox.dev/renewed-until]: give an RFC 3339 time with its offset, such as 2030-01-31T18:00:00Z'
  - expression: '!(''emberbox.dev/woken-for'' in variables.given) || variables.before[?''emberbox.dev/woken-for''].orValue(null)
      == variables.given[''emberbox.dev/woken-for''] || (type(string(variables.given[''emberbox.dev/woken-for'']))
      == string && string(variables.given[''emberbox.dev/woken-for'']) != '''' && string(variables.given[''emberbox.dev/woken-for'']).matches(''^(?:([0-9]{1,5}(?:[.][0-9]{1,3})?)h)?(?:([0-9]{1,7}(?:[.][0-9]{1,3})?)m)?(?:([0-9]{1,9}(?:[.][0-9]{1,3})?)s)?$'')
      && duration(string(variables.given[''emberbox.dev/woken-for''])) >= duration(''1s'') && duration(string(variables.given[''emberbox.dev/woken-for'']))
      <= duration(''87600h''))'
    message: 'metadata.annotations[emberbox.dev/woken-for]: give hours, minutes and seconds, such as 90s, 1h30m
      or 48h, from 1s to 87600h'
  - expression: '!(''emberbox.dev/woken-for-default'' in variables.given) || variables.before[?''emberbox.dev/woken-for-default''].orValue(null)
      == variables.given[''emberbox.dev/woken-for-default''] || (type(string(variables.given[''emberbox.dev/woken-for-default'']))
      == string && string(variables.given[''emberbox.dev/woken-for-default'']) != '''' && string(variables.given[''emberbox.dev/woken-for-default'']).matches(''^(?:([0-9]{1,5}(?:[.][0-9]{1,3})?)h)?(?:([0-9]{1,7}(?:[.][0-9]{1,3})?)m)?(?:([0-9]{1,9}(?:[.][0-9]{1,3})?)s)?$'')
      && duration(string(variables.given[''emberbox.dev/woken-for-default''])) >= duration(''1s'') && duration(string(variables.given[''emberbox.dev/woken-for-default'']))
      <= duration(''87600h''))'
    message: 'metadata.annotations[emberbox.dev/woken-for-default]: give hours, minutes and seconds, such as 90s,
      1h30m or 48h, from 1s to 87600h'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: annotations-of-sandboxes.emberbox.dev
spec:
  policyName: annotations-of-sandboxes.emberbox.dev
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: annotations-of-nodes.emberbox.dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - '*'
      resources:
      - nodes
      operations:
      - CREATE
      - UPDATE
  variables:
  - name: given
    expression: object.metadata.?annotations.orValue({})
  - name: before
    expression: 'oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})'
  validations:
  - expression: '!(''emberbox.dev/maintenance'' in variables.given) || variables.before[?''emberbox.dev/maintenance''].orValue(null)
      == variables.given[''emberbox.dev/maintenance''] || string(variables.given[''emberbox.dev/maintenance''])
      in [''Pause'', ''Stop'']'
    message: 'metadata.annotations[emberbox.dev/maintenance]: give Pause or Stop'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: annotations-of-nodes.emberbox.dev
spec:
  policyName: annotations-of-nodes.emberbox.dev
  validationActions:
  - Deny
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: annotations-of-namespaces.emberbox.dev
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups:
      - ''
      apiVersions:
      - '*'
      resources:
      - namespaces
      operations:
      - CREATE
      - UPDATE
  variables:
  - name: given
    expression: object.metadata.?annotations.orValue({})
  - name: before
    expression: 'oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})'
  validations:
  - expression: '!(''emberbox.dev/default-ttl'' in variables.given) || variables.before[?''emberbox.dev/default-ttl''].orValue(null)
      == variables.given[''emberbox.dev/default-ttl''] || (type(string(variables.given[''emberbox.dev/default-ttl'']))
      == string && string(variables.given[''emberbox.dev/default-ttl'']) != '''' && string(variables.given[''emberbox.dev/default-ttl'']).matches(''^(?:([0-9]{1,5}(?:[.][0-9]{1,3})?)h)?(?:([0-9]{1,7}(?:[.][0-9]{1,3})?)m)?(?:([0-9]{1,9}(?:[.][0-9]{1,3})?)s)?$'')
      && duration(string(variables.given[''emberbox.dev/default-ttl''])) >= duration(''1s'') && duration(string(variables.given[''emberbox.dev/default-ttl'']))
      <= duration(''87600h''))'
    message: 'metadata.annotations[emberbox.dev/default-ttl]: give hours, minutes and seconds, such as 90s, 1h30m
      or 48h, from 1s to 87600h'
  - expression: '!(''emberbox.dev/max-ttl'' in variables.given) || variables.before[?''emberbox.dev/max-ttl''].orValue(null)
      == variables.given[''emberbox.dev/max-ttl''] || (type(string(variables.given[''emberbox.dev/max-ttl''])) ==
      string && string(variables.given[''emberbox.dev/max-ttl'']) != '''' && string(variables.given[''emberbox.dev/max-ttl'']).matches(''^(?:([0-9]{1,5}(?:[.][0-9]{1,3})?)h)?(?:([0-9]{1,7}(?:[.][0-9]{1,3})?)m)?(?:([0-9]{1,9}(?:[.][0-9]{1,3})?)s)?$'')
      && duration(string(variables.given[''emberbox.dev/max-ttl''])) >= duration(''1s'') && duration(string(variables.given[''emberbox.dev/max-ttl'']))
      <= duration(''87600h''))'
    message: 'metadata.annotations[emberbox.dev/max-ttl]: give hours, minutes and seconds, such as 90s, 1h30m or
      48h, from 1s to 87600h'
  - expression: '!(''emberbox.dev/max-cpu'' in variables.given) || variables.before[?''emberbox.dev/max-cpu''].orValue(null)
      == variables.given[''emberbox.dev/max-cpu''] || string(variables.given[''emberbox.dev/max-cpu'']).matches(''^([0-9]{1,7})(?:[.]0{1,3}|000m)?$'')'
    message: 'metadata.annotations[emberbox.dev/max-cpu]: give whole CPUs, such as 16'
  - expression: '!(''emberbox.dev/max-memory'' in variables.given) || variables.before[?''emberbox.dev/max-memory''].orValue(null)
      == variables.given[''emberbox.dev/max-memory''] || (type(string(variables.given[''emberbox.dev/max-memory'']))
      == string && string(variables.given[''emberbox.dev/max-memory'']).matches(''^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$''))'
    message: 'metadata.annotations[emberbox.dev/max-memory]: give a number and a unit, such as 32Gi'
  - expression: '!(''emberbox.dev/max-disk'' in variables.given) || variables.before[?''emberbox.dev/max-disk''].orValue(null)
      == variables.given[''emberbox.dev/max-disk''] || (type(string(variables.given[''emberbox.dev/max-disk'']))
      == string && string(variables.given[''emberbox.dev/max-disk'']).matches(''^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$''))'
    message: 'metadata.annotations[emberbox.dev/max-disk]: give a number and a unit, such as 500Gi'
  - expression: '!(''emberbox.dev/credential-hosts'' in variables.given) || variables.before[?''emberbox.dev/credential-hosts''].orValue(null)
      == variables.given[''emberbox.dev/credential-hosts''] || string(variables.given[''emberbox.dev/credential-hosts'']).matches(''^[[:space:]]*(([*][.])?([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?[.])+[a-z]([-a-z0-9]{0,61}[a-z0-9])?([[:space:]]*,[[:space:]]*([*][.])?([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?[.])+[a-z]([-a-z0-9]{0,61}[a-z0-9])?)*)?[[:space:]]*$'')'
    message: 'metadata.annotations[emberbox.dev/credential-hosts]: give hosts in lower case, such as api.example.com,
      *.example.org'
  - expression: '!(''emberbox.dev/credential-models'' in variables.given) || variables.before[?''emberbox.dev/credential-models''].orValue(null)
      == variables.given[''emberbox.dev/credential-models''] || string(variables.given[''emberbox.dev/credential-models'']).matches(''^[[:space:]]*(([*][.])?([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?[.])+[a-z]([-a-z0-9]{0,61}[a-z0-9])?/[-_.:/@*a-zA-Z0-9]+([[:space:]]*,[[:space:]]*([*][.])?([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?[.])+[a-z]([-a-z0-9]{0,61}[a-z0-9])?/[-_.:/@*a-zA-Z0-9]+)*)?[[:space:]]*$'')'
    message: 'metadata.annotations[emberbox.dev/credential-models]: give a list of HOST/MODEL, such as api.example.com/small-*,
      api.example.com/large'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: annotations-of-namespaces.emberbox.dev
spec:
  policyName: annotations-of-namespaces.emberbox.dev
  validationActions:
  - Deny
