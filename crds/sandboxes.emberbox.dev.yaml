# Generated from crds/emberbox_api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxes.emberbox.dev
spec:
  group: emberbox.dev
  scope: Namespaced
  names:
    kind: Sandbox
    singular: sandbox
    plural: sandboxes
    shortNames:
    - sbx
    categories:
    - emberbox
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Source
      type: string
      jsonPath: .status.source
    - name: Node
      type: string
      jsonPath: .status.nodeName
    - name: Expires
      type: string
      jsonPath: .status.expiresAt
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A Firecracker microVM that can be paused with its memory, resumed and forked.
        required:
        - spec
        type: object
        properties:
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What the sandbox should be.
            required:
            - source
            type: object
            x-kubernetes-validations:
            - fieldPath: .resources.disk
              message: 'a disk can only grow: give at least the size that it had, which status.resources.disk shows'
              rule: 'has(self.source.image) || ((has(self.resources) && has(self.resources.disk)) && (has(oldSelf.resources)
                && has(oldSelf.resources.disk))) ? (!(type(((has(self.resources) && has(self.resources.disk)) ?
                self.resources.disk : dyn(''4Gi''))) == string && ((has(self.resources) && has(self.resources.disk))
                ? self.resources.disk : dyn(''4Gi'')).matches(''^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$''))
                || !quantity(((has(self.resources) && has(self.resources.disk)) ? self.resources.disk : dyn(''4Gi''))).isLessThan(quantity(((has(oldSelf.resources)
                && has(oldSelf.resources.disk)) ? oldSelf.resources.disk : dyn(''4Gi''))))) : true'
            - fieldPath: .files
              message: 'files are written once and cannot change: put them back, and use `kubectl sandbox upload`'
              rule: 'has(self.files) && has(oldSelf.files) ? self.files == oldSelf.files : (!has(self.files) ||
                size(self.files) == 0) && (!has(oldSelf.files) || size(oldSelf.files) == 0)'
            - fieldPath: .command
              message: give command or runEntrypoint, and not both
              rule: '!has(self.command) || !has(self.runEntrypoint) || !self.runEntrypoint'
            - fieldPath: .volumes
              message: 'volumes cannot change: put them back, or fork the sandbox with others'
              rule: 'has(self.volumes) && has(oldSelf.volumes) ? self.volumes == oldSelf.volumes : (!has(self.volumes)
                || size(self.volumes) == 0) && (!has(oldSelf.volumes) || size(oldSelf.volumes) == 0)'
            - fieldPath: .onMemoryLoss
              message: Rewind needs spec.history
              rule: self.onMemoryLoss != 'Rewind' || has(self.history)
            properties:
              command:
                description: Run at each cold boot, and once when a fork or restore is created. The sandbox outlasts
                  it. A change applies at the next cold boot.
                items:
                  pattern: ^[^\x00]*$
                  type: string
                maxItems: 4096
                minItems: 1
                type: array
              runEntrypoint:
                description: Run the image's entrypoint, in place of `command`.
                type: boolean
              restartPolicy:
                description: Whether the command is started again when it ends, after a wait that doubles from 1
                  s to 5 min. The default is the source's, or Never. A change applies at once.
                enum:
                - Never
                - OnFailure
                - Always
                type: string
              env:
                description: Added to the image's or the source's, for every command. A change applies at the next
                  cold boot.
                items:
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - message: give value or valueFrom, and not both
                    rule: '!has(self.value) || !has(self.valueFrom)'
                  properties:
                    name:
                      description: Printable ASCII, without `=`.
                      maxLength: 253
                      pattern: ^[ -<>-~]+$
                      type: string
                    value:
                      description: 'Taken as it is: nothing in it is expanded.'
                      maxLength: 32768
                      pattern: ^[^\x00]*$
                      type: string
                    valueFrom:
                      description: Where the value comes from. It is read when the sandbox starts, and never at
                        a pause or resume.
                      type: object
                      x-kubernetes-validations: &id002
                      - message: give exactly one of secretKeyRef and configMapKeyRef
                        rule: '[has(self.secretKeyRef), has(self.configMapKeyRef)].exists_one(given, given)'
                      properties:
                        secretKeyRef:
                          description: A key of a Secret.
                          required: &id001
                          - name
                          - key
                          type: object
                          properties:
                            name:
                              description: The object's name.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                              type: string
                            key:
                              description: The key.
                              maxLength: 253
                              pattern: ^[-._a-zA-Z0-9]+$
                              type: string
                            optional:
                              description: If it is missing, leave it out and do not wait for it.
                              type: boolean
                        configMapKeyRef:
                          description: A key of a ConfigMap.
                          required: *id001
                          type: object
                          properties:
                            name:
                              description: The object's name.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                              type: string
                            key:
                              description: The key.
                              maxLength: 253
                              pattern: ^[-._a-zA-Z0-9]+$
                              type: string
                            optional:
                              description: If it is missing, leave it out and do not wait for it.
                              type: boolean
                maxItems: 256
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              credentials:
                description: Usable in the guest, and never readable there. A change applies at once. A fork or
                  restore has its source's unless it gives a list, which may be empty.
                items:
                  required: &id009
                  - name
                  - hosts
                  type: object
                  x-kubernetes-validations: &id010
                  - message: give env or setTo, or the guest cannot use it
                    rule: has(self.env) || has(self.setTo)
                  - message: give secretKeyRef, and put $(VALUE) in any setTo. Only a constant setTo needs neither
                    rule: has(self.secretKeyRef) == (!has(self.setTo) || self.setTo.contains('$(VALUE)'))
                  properties:
                    name:
                      description: What refusals and the audit trail call it.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                      type: string
                    secretKeyRef:
                      description: 'The value: 8 to 8,192 printable ASCII characters. A change applies within a
                        minute.'
                      required: *id001
                      type: object
                      properties:
                        name:
                          description: The object's name.
                          maxLength: 253
                          pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                          type: string
                        key:
                          description: The key.
                          maxLength: 253
                          pattern: ^[-._a-zA-Z0-9]+$
                          type: string
                        optional:
                          description: If it is missing, leave it out and do not wait for it.
                          type: boolean
                    env:
                      description: The guest's variable that gets a placeholder.
                      maxLength: 128
                      pattern: ^[_a-zA-Z][_a-zA-Z0-9]*$
                      type: string
                    hosts:
                      description: The HTTPS hosts that get the value, in lower case. In *.example.com the star
                        is one label.
                      items:
                        maxLength: 253
                        pattern: ^([*][.])?([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?[.])+[a-z]([-a-z0-9]{0,61}[a-z0-9])?$
                        type: string
                      maxItems: 16
                      minItems: 1
                      type: array
                    header:
                      description: The only place where the value is put.
                      default: Authorization
                      maxLength: 64
                      pattern: ^[-_a-zA-Z0-9]+$
                      type: string
                      x-kubernetes-validations: &id011
                      - message: HTTP itself needs this header
                        rule: '!(self.lowerAscii().replace(''_'', ''-'') in [''accept-encoding'', ''connection'',
                          ''content-encoding'', ''content-length'', ''content-type'', ''expect'', ''host'', ''keep-alive'',
                          ''te'', ''trailer'', ''transfer-encoding'', ''upgrade'', ''forwarded'', ''x-forwarded-host'',
                          ''x-host'', ''x-original-url'', ''x-rewrite-url'', ''x-http-method'', ''x-http-method-override'',
                          ''x-method-override''])'
                    setTo:
                      description: Give every request the header with this text, such as `Bearer $(VALUE)`, whatever
                        the guest sends.
                      maxLength: 1024
                      pattern: ^[!-~]([ -~]*[!-~])?$
                      type: string
                    allow:
                      description: The requests that may be made. The default is all.
                      items:
                        description: Requests that have one of these methods, and a path with this prefix.
                        type: object
                        properties:
                          methods:
                            description: In upper case. The default is any.
                            items:
                              maxLength: 16
                              pattern: ^[A-Z]+$
                              type: string
                            maxItems: 8
                            minItems: 1
                            type: array
                          pathPrefix:
                            description: 'Whole segments: `/v1` covers `/v1/models`, and not `/v10`. The default
                              is any path.'
                            maxLength: 256
                            pattern: ^/[!-~]*$
                            type: string
                            x-kubernetes-validations: &id012
                            - message: 'a prefix has no wildcard: /v1/ covers all below it'
                              rule: '!self.contains(''*'')'
                      maxItems: 16
                      type: array
                    models:
                      description: The models that may be called, where `*` is any text. A request that names none
                        is then refused.
                      items:
                        maxLength: 128
                        pattern: ^[-_.:/@*a-zA-Z0-9]+$
                        type: string
                      maxItems: 32
                      type: array
                maxItems: 16
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
              files:
                description: Written once, at the first start, and owned by `user`. They cannot change.
                items:
                  required:
                  - path
                  type: object
                  x-kubernetes-validations:
                  - message: give exactly one of content and valueFrom
                    rule: '[has(self.content), has(self.valueFrom)].exists_one(given, given)'
                  properties:
                    path:
                      description: An absolute path. Missing directories are made.
                      maxLength: 1024
                      pattern: ^[^\x00]*$
                      type: string
                      x-kubernetes-validations:
                      - message: give the absolute path of a file, such as /etc/app.conf
                        rule: self.startsWith('/') && !self.endsWith('/')
                    content:
                      description: Its text.
                      maxLength: 250000
                      type: string
                    valueFrom:
                      description: Where the value comes from. It is read when the sandbox starts, and never at
                        a pause or resume.
                      type: object
                      x-kubernetes-validations: *id002
                      properties:
                        secretKeyRef:
                          description: A key of a Secret.
                          required: *id001
                          type: object
                          properties:
                            name:
                              description: The object's name.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                              type: string
                            key:
                              description: The key.
                              maxLength: 253
                              pattern: ^[-._a-zA-Z0-9]+$
                              type: string
                            optional:
                              description: If it is missing, leave it out and do not wait for it.
                              type: boolean
                        configMapKeyRef:
                          description: A key of a ConfigMap.
                          required: *id001
                          type: object
                          properties:
                            name:
                              description: The object's name.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                              type: string
                            key:
                              description: The key.
                              maxLength: 253
                              pattern: ^[-._a-zA-Z0-9]+$
                              type: string
                            optional:
                              description: If it is missing, leave it out and do not wait for it.
                              type: boolean
                    mode:
                      description: In octal. By default a file that exists keeps its mode, and a new one gets "0644".
                      maxLength: 5
                      x-kubernetes-int-or-string: true
                      x-kubernetes-validations:
                      - message: give an octal mode in quotes, such as "0644"
                        rule: 'type(self) == int ? (self >= 0 && self <= 511 && !(self in [400, 440, 444, 500]))
                          : self.matches(''^0?[0-7]{3,4}$'')'
                maxItems: 64
                type: array
                x-kubernetes-list-map-keys:
                - path
                x-kubernetes-list-type: map
              user:
                description: Who runs commands, as NAME, UID or either with `:GROUP`. The default is the image's
                  or the source's. A change applies at the next cold boot.
                maxLength: 256
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: give a name or a number, such as app, 1000 or app:staff
                  rule: 'type(self) == int ? (self >= 0) : self.matches(''^[a-zA-Z0-9_][-.a-zA-Z0-9_@$]*(:[a-zA-Z0-9_][-.a-zA-Z0-9_@$]*)?$'')'
              workingDir:
                description: 'Where commands run: an absolute path, which is made if it is missing. The default
                  is the image''s or the source''s. A change applies at the next cold boot.'
                maxLength: 1024
                pattern: ^/[^\x00]*$
                type: string
              readinessProbe:
                description: The sandbox is not Ready until this has passed, once, after a cold boot or a copy.
                type: object
                x-kubernetes-validations:
                - message: give exactly one of exec, httpGet and tcpSocket
                  rule: '[has(self.exec), has(self.httpGet), has(self.tcpSocket)].exists_one(given, given)'
                properties:
                  exec:
                    description: Passes when a command exits with 0.
                    required:
                    - command
                    type: object
                    properties:
                      command:
                        description: The program and its arguments.
                        items:
                          pattern: ^[^\x00]*$
                          type: string
                        maxItems: 4096
                        minItems: 1
                        type: array
                  httpGet:
                    description: Passes when a GET has a status from 200 to 399.
                    required:
                    - port
                    type: object
                    properties:
                      port:
                        description: The port. The guest may listen on loopback, or on its own address.
                        maximum: 65535
                        minimum: 1
                        type: integer
                      path:
                        description: The path and any query, percent-encoded. The default is `/`.
                        maxLength: 2048
                        pattern: ^/[!-~]*$
                        type: string
                  tcpSocket:
                    description: Passes when a port accepts a connection.
                    required:
                    - port
                    type: object
                    properties:
                      port:
                        description: The port. The guest may listen on loopback, or on its own address.
                        maximum: 65535
                        minimum: 1
                        type: integer
                  periodSeconds:
                    description: The time between two attempts.
                    default: 1
                    maximum: 60
                    minimum: 1
                    type: integer
                  timeoutSeconds:
                    description: The timeout of one attempt.
                    default: 5
                    maximum: 60
                    minimum: 1
                    type: integer
              hooks:
                description: Commands to run around a capture. One that fails is run again, so it should be safe
                  to repeat.
                type: object
                properties:
                  beforeCapture:
                    description: Before each pause, fork or Checkpoint. If it fails, nothing is captured.
                    items:
                      pattern: ^[^\x00]*$
                      type: string
                    maxItems: 4096
                    minItems: 1
                    type: array
                  afterRestore:
                    description: After each resume, and in each copy. The sandbox is not Running until it has succeeded.
                    items:
                      pattern: ^[^\x00]*$
                      type: string
                    maxItems: 4096
                    minItems: 1
                    type: array
                  timeoutSeconds:
                    description: The timeout of each hook.
                    default: 30
                    maximum: 600
                    minimum: 1
                    type: integer
              network:
                description: A change applies at once. A fork or restore has its source's ingress, unless it gives
                  its own.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  egress:
                    description: 'What the guest may reach. The first that applies decides: the node''s deny list,
                      allowOut, denyOut, allowInternetAccess. A fork or restore inherits each field that it leaves
                      out.'
                    type: object
                    x-kubernetes-validations: &id004
                    - fieldPath: .allowOut
                      message: 'domains restrict nothing while all else is allowed: set allowInternetAccess to false,
                        or add 0.0.0.0/0 to denyOut'
                      rule: '!has(self.allowOut) || !self.allowOut.exists(each, each.matches(''^([*][.])?([_a-zA-Z0-9]([-_a-zA-Z0-9]{0,61}[a-zA-Z0-9])?[.])*[a-zA-Z]([-_a-zA-Z0-9]{0,61}[a-zA-Z0-9])?$''))
                        || !has(self.allowInternetAccess) || !self.allowInternetAccess || (has(self.denyOut) &&
                        self.denyOut.exists(each, !each.contains('':'')))'
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      allowInternetAccess:
                        description: Whether an address that no list names may be reached. Left out, it is false
                          if allowOut does more than make exceptions to denyOut, and otherwise the source's, or
                          true.
                        type: boolean
                      allowOut:
                        description: IPv4 addresses and ranges, on any port. Domains, exact or as *.example.com,
                          on ports 80 and 443.
                        items:
                          maxLength: 253
                          type: string
                          x-kubernetes-validations: &id005
                          - message: give an IPv4 address, a range such as 192.0.2.0/24, or a domain such as example.com
                              or *.example.com, with no scheme, port or path. IPv6 cannot be allowed
                            rule: self.matches('^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])[.]){3}(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(/(3[0-2]|[12]?[0-9]))?$')
                              || self.matches('^([*][.])?([_a-zA-Z0-9]([-_a-zA-Z0-9]{0,61}[a-zA-Z0-9])?[.])*[a-zA-Z]([-_a-zA-Z0-9]{0,61}[a-zA-Z0-9])?$')
                        maxItems: 256
                        type: array
                      denyOut:
                        description: Addresses and ranges. In a fork or restore they add to the source's.
                        items:
                          maxLength: 253
                          type: string
                          x-kubernetes-validations: &id006
                          - message: 'a domain cannot be denied, since its addresses would stay open: deny 0.0.0.0/0,
                              and list what is wanted in allowOut'
                            rule: '!self.matches(''^([*][.])?([_a-zA-Z0-9]([-_a-zA-Z0-9]{0,61}[a-zA-Z0-9])?[.])*[a-zA-Z]([-_a-zA-Z0-9]{0,61}[a-zA-Z0-9])?$'')'
                          - message: give an address, or a range such as 192.0.2.0/24
                            rule: self.matches('^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])[.]){3}(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(/(3[0-2]|[12]?[0-9]))?$')
                              || self.matches('^([*][.])?([_a-zA-Z0-9]([-_a-zA-Z0-9]{0,61}[a-zA-Z0-9])?[.])*[a-zA-Z]([-_a-zA-Z0-9]{0,61}[a-zA-Z0-9])?$')
                              || (self.contains(':') && (isIP(self) || isCIDR(self)))
                        maxItems: 256
                        type: array
                  ingress:
                    description: Requests that come through the gateway.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      allowPublicTraffic:
                        description: Serve requests that do not have the sandbox's token.
                        default: false
                        type: boolean
                      autoResume:
                        description: Let requests and commands wake the sandbox when it has expired, and keep it
                          awake.
                        default: false
                        type: boolean
              rateLimits:
                description: A change applies at once. A fork or restore that leaves this out has its source's.
                type: object
                properties:
                  networkBytesPerSecond:
                    description: Through the guest's network interface, in each direction.
                    maxLength: 24
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: give a number and a unit, such as 512Mi or 2Gi
                      rule: (type(self) == string && self.matches('^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$'))
                    - message: give a size from 64Ki to 100Gi; 1M is less than 1Mi
                      rule: '!(type(self) == string && self.matches(''^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$''))
                        || (!quantity(self).isLessThan(quantity(''64Ki'')) && !quantity(self).isGreaterThan(quantity(''100Gi'')))'
                  diskBytesPerSecond:
                    description: To and from the writable disk, and separately from the image.
                    maxLength: 24
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: give a number and a unit, such as 512Mi or 2Gi
                      rule: (type(self) == string && self.matches('^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$'))
                    - message: give a size from 64Ki to 100Gi; 1M is less than 1Mi
                      rule: '!(type(self) == string && self.matches(''^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$''))
                        || (!quantity(self).isLessThan(quantity(''64Ki'')) && !quantity(self).isGreaterThan(quantity(''100Gi'')))'
                  diskOperationsPerSecond:
                    description: Requests to the writable disk, and separately to the image.
                    maximum: 10000000
                    minimum: 10
                    type: integer
              resources:
                description: The size of the VM. A change applies at the next cold boot. A fork or restore starts
                  with its source's size, and keeps whatever it leaves out here.
                type: object
                properties:
                  cpu:
                    description: Whole virtual CPUs, 1 to 32. For an image the default is 1.
                    maxLength: 8
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: give whole CPUs from 1 to 32, such as 2 or 2000m
                      rule: 'type(self) == int ? (self >= 1 && self <= 32) : self.matches(''^([1-9]|[12][0-9]|3[0-2])([.]0{1,3}|000m)?$'')'
                  memory:
                    description: RAM, 128Mi to 256Gi. For an image the default is 512Mi.
                    maxLength: 24
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: give a number and a unit, such as 512Mi or 2Gi
                      rule: (type(self) == string && self.matches('^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$'))
                    - message: give a size from 128Mi to 256Gi; 1M is less than 1Mi
                      rule: '!(type(self) == string && self.matches(''^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$''))
                        || (!quantity(self).isLessThan(quantity(''128Mi'')) && !quantity(self).isGreaterThan(quantity(''256Gi'')))'
                  disk:
                    description: Writable space on top of the image, 64Mi to 1Ti. It can only grow. For an image
                      the default is 4Gi.
                    maxLength: 24
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: give a number and a unit, such as 512Mi or 2Gi
                      rule: (type(self) == string && self.matches('^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$'))
                    - message: give a size from 64Mi to 1Ti; 1M is less than 1Mi
                      rule: '!(type(self) == string && self.matches(''^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$''))
                        || (!quantity(self).isLessThan(quantity(''64Mi'')) && !quantity(self).isGreaterThan(quantity(''1Ti'')))'
              imagePullSecrets:
                description: Secrets with logins for the image's registry. They are not read after the image has
                  been pulled.
                items:
                  required:
                  - name
                  type: object
                  properties:
                    name:
                      description: A Secret in this namespace, such as `kubectl create secret docker-registry` makes.
                      maxLength: 253
                      pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                      type: string
                maxItems: 16
                type: array
              nodeSelector:
                description: Labels that the node must have. They count only at placement.
                additionalProperties:
                  maxLength: 63
                  type: string
                maxProperties: 64
                type: object
                x-kubernetes-validations:
                - message: 'give labels of letters, digits, ''-'', ''_'' and ''.'', such as example.com/team: red'
                  rule: self.all(key, !format.qualifiedName().validate(key).hasValue() && !format.labelValue().validate(self[key]).hasValue())
              tolerations:
                description: Taints that the node may have, as for a Pod. They count only at placement, and a copy
                  needs none.
                items:
                  type: object
                  x-kubernetes-validations:
                  - message: give a key with operator Equal, and no value with operator Exists
                    rule: 'self.operator == ''Exists'' ? !has(self.value) || self.value == '''' : has(self.key)
                      && self.key != '''''
                  properties:
                    key:
                      description: The taint's key. With none, and operator Exists, every taint is tolerated.
                      maxLength: 317
                      type: string
                    operator:
                      description: Equal compares the value, and Exists takes any.
                      enum:
                      - Equal
                      - Exists
                      type: string
                      default: Equal
                    value:
                      description: The taint's value.
                      maxLength: 63
                      type: string
                    effect:
                      description: The taint's effect. If it is left out, any effect matches.
                      enum:
                      - NoSchedule
                      - PreferNoSchedule
                      - NoExecute
                      type: string
                maxItems: 32
                type: array
              source:
                description: 'What the sandbox starts from: exactly one of these. It cannot change.'
                type: object
                x-kubernetes-validations:
                - message: give exactly one of image, checkpoint and sandbox
                  rule: '[has(self.image), has(self.checkpoint), has(self.sandbox)].exists_one(given, given)'
                - message: 'the source cannot change: put it back, or create another object'
                  rule: self == oldSelf
                properties:
                  image:
                    description: An OCI image to boot, such as `python:3.12-slim`.
                    maxLength: 512
                    type: string
                    x-kubernetes-validations:
                    - message: give an image reference in lower case and with no scheme, such as python:3.12-slim
                      rule: self.matches('^([a-zA-Z0-9]([-a-zA-Z0-9]*[a-zA-Z0-9])?([.][a-zA-Z0-9]([-a-zA-Z0-9]*[a-zA-Z0-9])?)*(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[a-zA-Z0-9_][-.a-zA-Z0-9_]{0,127})?(@sha256:[a-f0-9]{64})?$')
                  checkpoint:
                    description: A Checkpoint in this namespace to start from.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                  sandbox:
                    description: A Sandbox in this namespace to fork. The copy has all that is in its memory and
                      on its disk, credentials included. A copy of a stopped one boots from its disk.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
              state:
                description: 'Running. Paused: memory and disk are kept, and no CPU or RAM is held. Stopped: only
                  the disk is kept.'
                enum:
                - Running
                - Paused
                - Stopped
                type: string
                default: Running
              onMemoryLoss:
                description: 'What to do when the VM is lost or its checkpoint is unusable. Stall: touch nothing
                  and wait for a person. ColdBoot: give up the memory and boot from the sandbox''s own disk. Rewind:
                  go back to the newest point of its history.'
                enum:
                - Stall
                - ColdBoot
                - Rewind
                type: string
                default: Stall
              durability:
                description: 'Bucket: each pause and stop is uploaded. Node: nothing is. By default a copy follows
                  its source, and any other sandbox has Bucket where the cluster has one.'
                enum: &id003
                - Bucket
                - Node
                type: string
              ttl:
                description: When the sandbox expires, and what happens then. A change restarts the clock.
                type: object
                x-kubernetes-validations: &id013
                - fieldPath: .deleteAfter
                  message: 'action Delete leaves nothing to delete later: leave out one of the two'
                  rule: '!has(self.deleteAfter) || self.action != ''Delete'''
                properties:
                  duration:
                    description: The time that it runs after each start or resume, such as 90s or 1h30m.
                    maxLength: 40
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations: &id014
                    - message: give hours, minutes and seconds, such as 90s, 1h30m or 48h, from 1s to 87600h
                      rule: (type(self) == string && self != '' && self.matches('^(?:([0-9]{1,5}(?:[.][0-9]{1,3})?)h)?(?:([0-9]{1,7}(?:[.][0-9]{1,3})?)m)?(?:([0-9]{1,9}(?:[.][0-9]{1,3})?)s)?$')
                        && duration(self) >= duration('1s') && duration(self) <= duration('87600h'))
                  idle:
                    description: The time that it may go without an attached command, a transfer, a connection or
                      a request.
                    maxLength: 40
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations: &id015
                    - message: give hours, minutes and seconds, such as 90s, 1h30m or 48h, from 1s to 87600h
                      rule: (type(self) == string && self != '' && self.matches('^(?:([0-9]{1,5}(?:[.][0-9]{1,3})?)h)?(?:([0-9]{1,7}(?:[.][0-9]{1,3})?)m)?(?:([0-9]{1,9}(?:[.][0-9]{1,3})?)s)?$')
                        && duration(self) >= duration('1s') && duration(self) <= duration('87600h'))
                  defaultDuration:
                    description: For a sandbox with neither duration nor idle, in place of its namespace's default-ttl.
                      Use renews such a deadline.
                    maxLength: 40
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations: &id016
                    - message: give hours, minutes and seconds, such as 90s, 1h30m or 48h, from 1s to 87600h
                      rule: (type(self) == string && self != '' && self.matches('^(?:([0-9]{1,5}(?:[.][0-9]{1,3})?)h)?(?:([0-9]{1,7}(?:[.][0-9]{1,3})?)m)?(?:([0-9]{1,9}(?:[.][0-9]{1,3})?)s)?$')
                        && duration(self) >= duration('1s') && duration(self) <= duration('87600h'))
                  action:
                    description: Pause keeps memory and disk, and Stop the disk. Delete removes the object, which
                      Git may create again.
                    enum: &id017
                    - Pause
                    - Stop
                    - Delete
                    type: string
                    default: Pause
                  deleteAfter:
                    description: Delete the object once it has been expired for this long.
                    maxLength: 40
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations: &id018
                    - message: give hours, minutes and seconds, such as 90s, 1h30m or 48h, from 1s to 87600h
                      rule: (type(self) == string && self != '' && self.matches('^(?:([0-9]{1,5}(?:[.][0-9]{1,3})?)h)?(?:([0-9]{1,7}(?:[.][0-9]{1,3})?)m)?(?:([0-9]{1,9}(?:[.][0-9]{1,3})?)s)?$')
                        && duration(self) >= duration('1s') && duration(self) <= duration('87600h'))
              history:
                description: Points that are taken by themselves while the sandbox runs. An idle guest gets none.
                required:
                - every
                type: object
                x-kubernetes-validations:
                - fieldPath: .every
                  message: give 5s or more
                  rule: '!(type(self.every) == string && self.every != '''' && self.every.matches(''^(?:([0-9]{1,5}(?:[.][0-9]{1,3})?)h)?(?:([0-9]{1,7}(?:[.][0-9]{1,3})?)m)?(?:([0-9]{1,9}(?:[.][0-9]{1,3})?)s)?$'')
                    && duration(self.every) >= duration(''1s'') && duration(self.every) <= duration(''87600h''))
                    || duration(self.every) >= duration(''5s'')'
                properties:
                  every:
                    description: The time between two points, from 5s.
                    maxLength: 40
                    x-kubernetes-int-or-string: true
                    x-kubernetes-validations:
                    - message: give hours, minutes and seconds, such as 90s, 1h30m or 48h, from 1s to 87600h
                      rule: (type(self) == string && self != '' && self.matches('^(?:([0-9]{1,5}(?:[.][0-9]{1,3})?)h)?(?:([0-9]{1,7}(?:[.][0-9]{1,3})?)m)?(?:([0-9]{1,9}(?:[.][0-9]{1,3})?)s)?$')
                        && duration(self) >= duration('1s') && duration(self) <= duration('87600h'))
                  keep:
                    description: How many are kept.
                    default: 6
                    maximum: 64
                    minimum: 1
                    type: integer
              rewind:
                description: Take the sandbox back, in place. The state before that is kept as a point of its history.
                required:
                - request
                type: object
                x-kubernetes-validations:
                - message: give exactly one of checkpoint and point
                  rule: '[has(self.checkpoint), has(self.point)].exists_one(given, given)'
                properties:
                  checkpoint:
                    description: A Checkpoint in this namespace.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                  point:
                    description: The id of a point in status.history.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                  request:
                    description: Any text. Each new value counts once.
                    maxLength: 64
                    minLength: 1
                    type: string
              volumes:
                description: Held from each start until it stops or is deleted. They cannot change.
                items:
                  required:
                  - name
                  - path
                  type: object
                  properties:
                    name:
                      description: A SandboxVolume in this namespace.
                      maxLength: 63
                      pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                      type: string
                    path:
                      description: Where the guest has it. The directory is made if it is missing.
                      maxLength: 256
                      pattern: ^(/[^/\x00]+)+$
                      type: string
                      x-kubernetes-validations:
                      - message: give a plain absolute path outside /proc, /sys, /dev and /run/emberbox, such as
                          /cache
                        rule: '!self.contains(''/../'') && !self.endsWith(''/..'') && !self.contains(''/./'') &&
                          !self.endsWith(''/.'') && !self.matches(''^/(proc|sys|dev|run/emberbox)(/|$)'') && self
                          != ''/run'''
                    readOnly:
                      description: A volume has one writer, or many readers.
                      type: boolean
                maxItems: 4
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
                x-kubernetes-validations:
                - message: give each volume its own path
                  rule: self.all(a, self.exists_one(b, a.path == b.path))
          status:
            description: What the sandbox is now.
            type: object
            properties:
              observedGeneration:
                description: The generation that this status describes; -1 until the operator has seen the object.
                default: -1
                type: integer
              conditions:
                description: 'Ready: the object is where its spec says. Reconciling: it is on its way. Stalled:
                  it needs a person. Running: commands can run now. Completed: the command has ended. Moving: it
                  is going to another node, or should and cannot. Durable: the bucket has it as it is now.'
                items:
                  required:
                  - type
                  - status
                  - reason
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                  properties:
                    type:
                      description: Ready, Reconciling, Stalled, Moving, Durable or, for a Sandbox, Running and Completed.
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: A stable word for the cause.
                      type: string
                    message:
                      description: The cause, and what to do about it.
                      default: ''
                      type: string
                    observedGeneration:
                      description: The generation that this condition describes.
                      type: integer
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              id:
                description: A unique name that is safe in DNS.
                type: string
              durableAt:
                description: The moment that the bucket can bring back.
                format: date-time
                type: string
              inheritedDurability:
                description: Node if its source had that, so that a copy does not upload what its source kept out
                  of the bucket.
                enum: *id003
                type: string
              parked:
                description: Set while no node has the data. It is in the bucket, and comes back when it is needed.
                required:
                - since
                type: object
                properties:
                  since:
                    description: When it left its node, or was recovered.
                    format: date-time
                    type: string
                  discardsMemory:
                    description: True if it is to boot from its disk, as `onMemoryLoss` allows.
                    type: boolean
              recoveredFrom:
                description: The UID of the earlier object of this name whose data it has taken over.
                type: string
              nodeAhead:
                description: Set while the node has a later version of this object than the API server. The annotation
                  emberbox.dev/overrule-node takes this value.
                type: string
              revisionOffset:
                description: Added to the revisions that the node is sent, so that they still rise after it has
                  been overruled.
                type: integer
              phase:
                description: The stage of its lifecycle.
                enum:
                - Pending
                - Creating
                - Running
                - Pausing
                - Paused
                - Resuming
                - Stopping
                - Stopped
                - Failed
                - Unknown
                - Terminating
                type: string
              source:
                description: The source in one word, for tables.
                type: string
              nodeName:
                description: The node that holds the sandbox. A move changes it, and a parked sandbox has none.
                type: string
              epoch:
                description: Rises with each move. Only the node that has the sandbox at this epoch may run it.
                type: integer
              move:
                description: The sandbox's latest move to another node.
                required:
                - cause
                - step
                - fromNode
                - startedAt
                type: object
                properties:
                  cause:
                    description: 'Request: someone asked. Drain: its node is being emptied. CannotStart: its node
                      is full, does not match its memory, or cannot get its source.'
                    enum:
                    - Request
                    - Drain
                    - CannotStart
                    type: string
                  step:
                    description: 'Copying: the guest runs while most data goes. HandingOver: it is paused while
                      the rest goes. Starting: it belongs to the new node. Returning: the handover has failed, and
                      it starts where it was. In the end, Done or Failed.'
                    enum:
                    - Copying
                    - HandingOver
                    - Starting
                    - Returning
                    - Done
                    - Failed
                    type: string
                  fromNode:
                    description: The node that it leaves.
                    type: string
                  toNode:
                    description: The node that it goes to, if one was found.
                    type: string
                  request:
                    description: The last value of the annotation emberbox.dev/move that was acted on.
                    type: string
                  discardsMemory:
                    description: True if no node matches its memory, so that it moves as a disk, as `onMemoryLoss`
                      allows.
                    type: boolean
                  startedAt:
                    description: When the move began.
                    format: date-time
                    type: string
                  pausedAt:
                    description: When the handover began, if the guest was running then.
                    format: date-time
                    type: string
                  endedAt:
                    description: When it was done, or given up.
                    format: date-time
                    type: string
                  troubledSince:
                    description: Since when it has been failing, while it is still tried.
                    format: date-time
                    type: string
                  failures:
                    description: How many moves in a row have failed.
                    type: integer
                  reason:
                    description: A stable word for why it failed.
                    type: string
                  message:
                    description: Why it failed.
                    type: string
              imageDigest:
                description: The digest of the image under the sandbox's disk.
                type: string
              resources:
                description: The size that the VM has.
                required: &id007
                - cpu
                - memory
                - disk
                type: object
                properties:
                  cpu:
                    description: Virtual CPUs.
                    type: integer
                  memory:
                    description: RAM.
                    type: string
                  disk:
                    description: Writable space.
                    maxLength: 24
                    type: string
                  volumes:
                    description: A copy gets a private clone of each.
                    items:
                      required: &id008
                      - name
                      - size
                      type: object
                      properties:
                        name:
                          description: The SandboxVolume that it is, or is a clone of.
                          type: string
                        size:
                          description: Its full size.
                          type: string
                        private:
                          description: True for a private clone.
                          type: boolean
                    type: array
              network:
                description: The rules in force, with what is inherited.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  egress:
                    description: 'What the guest may reach. The first that applies decides: the node''s deny list,
                      allowOut, denyOut, allowInternetAccess. A fork or restore inherits each field that it leaves
                      out.'
                    type: object
                    x-kubernetes-validations: *id004
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      allowInternetAccess:
                        description: Whether an address that no list names may be reached. Left out, it is false
                          if allowOut does more than make exceptions to denyOut, and otherwise the source's, or
                          true.
                        type: boolean
                      allowOut:
                        description: IPv4 addresses and ranges, on any port. Domains, exact or as *.example.com,
                          on ports 80 and 443.
                        items:
                          maxLength: 253
                          type: string
                          x-kubernetes-validations: *id005
                        maxItems: 256
                        type: array
                      denyOut:
                        description: Addresses and ranges. In a fork or restore they add to the source's.
                        items:
                          maxLength: 253
                          type: string
                          x-kubernetes-validations: *id006
                        maxItems: 256
                        type: array
                  ingress:
                    description: Requests that come through the gateway.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      allowPublicTraffic:
                        description: Serve requests that do not have the sandbox's token.
                        default: false
                        type: boolean
                      autoResume:
                        description: Let requests and commands wake the sandbox when it has expired, and keep it
                          awake.
                        default: false
                        type: boolean
              restarts:
                description: How often memory was lost and the sandbox was booted from its disk, as `onMemoryLoss`
                  allows.
                type: integer
              wentBackTo:
                description: The moment that it last went on from after its node or memory was lost. What it did
                  later is gone.
                format: date-time
                type: string
              history:
                description: The points that it can be rewound to, the oldest first.
                items:
                  required:
                  - id
                  - cause
                  - takenAt
                  type: object
                  properties:
                    id:
                      description: Also the name of the Checkpoint that has it.
                      type: string
                    cause:
                      description: 'Interval: it was due. Rewind: it is the state before the last rewind.'
                      enum:
                      - Interval
                      - Rewind
                      type: string
                    takenAt:
                      description: When it was taken.
                      format: date-time
                      type: string
                    durable:
                      description: True once the bucket has it.
                      type: boolean
                type: array
              rewind:
                description: The sandbox's latest rewind.
                required:
                - request
                - step
                - target
                type: object
                properties:
                  request:
                    description: From the spec, unless the cause is a loss of memory.
                    type: string
                  afterLoss:
                    description: True if `onMemoryLoss` has asked for it.
                    type: boolean
                  step:
                    description: 'Preparing: the target is brought to its node. Rewinding: the node is at it. In
                      the end, Done, Failed or Skipped. Only Done has changed anything.'
                    enum:
                    - Preparing
                    - Rewinding
                    - Done
                    - Failed
                    - Skipped
                    type: string
                  target:
                    description: The Checkpoint or the point.
                    type: string
                  targetUid:
                    description: Its UID on the node.
                    type: string
                  resources:
                    description: The size that the VM has.
                    required: *id007
                    type: object
                    properties:
                      cpu:
                        description: Virtual CPUs.
                        type: integer
                      memory:
                        description: RAM.
                        type: string
                      disk:
                        description: Writable space.
                        maxLength: 24
                        type: string
                      volumes:
                        description: A copy gets a private clone of each.
                        items:
                          required: *id008
                          type: object
                          properties:
                            name:
                              description: The SandboxVolume that it is, or is a clone of.
                              type: string
                            size:
                              description: Its full size.
                              type: string
                            private:
                              description: True for a private clone.
                              type: boolean
                        type: array
                  undoUid:
                    description: The UID of the point that gets the present state.
                    type: string
                  undo:
                    description: The point with the state before the last rewind that was done.
                    type: string
                  reason:
                    description: A stable word for why it failed.
                    type: string
                  message:
                    description: Why it failed, or was skipped.
                    type: string
                  failedAt:
                    description: When it failed.
                    format: date-time
                    type: string
                  refused:
                    description: The points that a rewind after a loss has tried in vain.
                    items:
                      type: string
                    type: array
                  counted:
                    description: The spec's latest requests, which do not count again.
                    items:
                      type: string
                    type: array
              branch:
                description: What its rewinds have left behind, so that no loss takes it back there.
                type: object
                properties:
                  origin:
                    description: The target of the last rewind that was asked for. It stands in until there is a
                      later point.
                    type: string
                  originUid:
                    description: Its UID on the node.
                    type: string
                  since:
                    description: When that rewind was done. A pause or a stop from before then is left behind.
                    format: date-time
                    type: string
                  abandoned:
                    description: The points that its present state does not come from.
                    items:
                      type: string
                    type: array
              poweredOffAt:
                description: When its guest last powered itself off.
                format: date-time
                type: string
              exitCode:
                description: The command's exit code, as a shell would report it, once the command has ended.
                type: integer
              commandRestarts:
                description: How often `restartPolicy` has started the command again.
                type: integer
              lineage:
                description: Where a fork or restore came from.
                required:
                - parent
                type: object
                properties:
                  parent:
                    description: The object that this sandbox was copied from. It may since have been deleted.
                    required:
                    - kind
                    - name
                    - uid
                    type: object
                    properties:
                      kind:
                        description: Sandbox or Checkpoint.
                        enum:
                        - Sandbox
                        - Checkpoint
                        type: string
                      name:
                        description: Its name.
                        type: string
                      uid:
                        description: Its UID.
                        type: string
                  sandbox:
                    description: 'The Sandbox whose memory this one started with: the parent, or the parent''s source.'
                    type: string
                  egress:
                    description: The parent's rules at the time of the copy. The spec's own rules are merged over
                      them.
                    type: object
                    x-kubernetes-validations: *id004
                    x-kubernetes-preserve-unknown-fields: true
                    properties:
                      allowInternetAccess:
                        description: Whether an address that no list names may be reached. Left out, it is false
                          if allowOut does more than make exceptions to denyOut, and otherwise the source's, or
                          true.
                        type: boolean
                      allowOut:
                        description: IPv4 addresses and ranges, on any port. Domains, exact or as *.example.com,
                          on ports 80 and 443.
                        items:
                          maxLength: 253
                          type: string
                          x-kubernetes-validations: *id005
                        maxItems: 256
                        type: array
                      denyOut:
                        description: Addresses and ranges. In a fork or restore they add to the source's.
                        items:
                          maxLength: 253
                          type: string
                          x-kubernetes-validations: *id006
                        maxItems: 256
                        type: array
                  credentials:
                    description: The parent's at the time of the copy. They apply unless the spec has a list of
                      its own.
                    items:
                      required: *id009
                      type: object
                      x-kubernetes-validations: *id010
                      properties:
                        name:
                          description: What refusals and the audit trail call it.
                          maxLength: 63
                          pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                          type: string
                        secretKeyRef:
                          description: 'The value: 8 to 8,192 printable ASCII characters. A change applies within
                            a minute.'
                          required: *id001
                          type: object
                          properties:
                            name:
                              description: The object's name.
                              maxLength: 253
                              pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                              type: string
                            key:
                              description: The key.
                              maxLength: 253
                              pattern: ^[-._a-zA-Z0-9]+$
                              type: string
                            optional:
                              description: If it is missing, leave it out and do not wait for it.
                              type: boolean
                        env:
                          description: The guest's variable that gets a placeholder.
                          maxLength: 128
                          pattern: ^[_a-zA-Z][_a-zA-Z0-9]*$
                          type: string
                        hosts:
                          description: The HTTPS hosts that get the value, in lower case. In *.example.com the star
                            is one label.
                          items:
                            maxLength: 253
                            pattern: ^([*][.])?([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?[.])+[a-z]([-a-z0-9]{0,61}[a-z0-9])?$
                            type: string
                          maxItems: 16
                          minItems: 1
                          type: array
                        header:
                          description: The only place where the value is put.
                          default: Authorization
                          maxLength: 64
                          pattern: ^[-_a-zA-Z0-9]+$
                          type: string
                          x-kubernetes-validations: *id011
                        setTo:
                          description: Give every request the header with this text, such as `Bearer $(VALUE)`,
                            whatever the guest sends.
                          maxLength: 1024
                          pattern: ^[!-~]([ -~]*[!-~])?$
                          type: string
                        allow:
                          description: The requests that may be made. The default is all.
                          items:
                            description: Requests that have one of these methods, and a path with this prefix.
                            type: object
                            properties:
                              methods:
                                description: In upper case. The default is any.
                                items:
                                  maxLength: 16
                                  pattern: ^[A-Z]+$
                                  type: string
                                maxItems: 8
                                minItems: 1
                                type: array
                              pathPrefix:
                                description: 'Whole segments: `/v1` covers `/v1/models`, and not `/v10`. The default
                                  is any path.'
                                maxLength: 256
                                pattern: ^/[!-~]*$
                                type: string
                                x-kubernetes-validations: *id012
                          maxItems: 16
                          type: array
                        models:
                          description: The models that may be called, where `*` is any text. A request that names
                            none is then refused.
                          items:
                            maxLength: 128
                            pattern: ^[-_.:/@*a-zA-Z0-9]+$
                            type: string
                          maxItems: 32
                          type: array
                    maxItems: 16
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
              checkpoint:
                description: While paused, the checkpoint that the sandbox will resume from.
                required:
                - id
                - bytes
                - digests
                type: object
                properties:
                  id:
                    description: Its name in the node's store.
                    type: string
                  bytes:
                    description: The space its files take, counting blocks that it shares with others.
                    format: int64
                    type: integer
                  digests:
                    description: SHA-256 digests. Those of memory and disk are taken over their tables of chunk
                      digests.
                    required:
                    - disk
                    type: object
                    properties:
                      state:
                        description: The digest of the CPU and device state.
                        type: string
                      memory:
                        description: The digest of the guest's memory.
                        type: string
                      disk:
                        description: The digest of the writable disk.
                        type: string
                  compatibility:
                    description: What a node must match to restore a checkpoint exactly.
                    required:
                    - firecracker
                    - snapshotFormat
                    - architecture
                    - hostKernel
                    - host
                    - cpu
                    - guestKernel
                    - guestProtocol
                    type: object
                    properties:
                      firecracker:
                        description: The Firecracker version that wrote it. The store keeps that binary and restores
                          with it.
                        type: string
                      snapshotFormat:
                        description: Firecracker's snapshot format version.
                        type: string
                      architecture:
                        description: The node's architecture.
                        type: string
                      hostKernel:
                        description: The node's kernel release.
                        type: string
                      host:
                        description: A keyed hash of the machine ID of the node that captured it. It need not match.
                        type: string
                      cpu:
                        description: A hash of the CPU's vendor, family, model, stepping, microcode and flags.
                        type: string
                      guestKernel:
                        description: The digest of the guest's kernel.
                        type: string
                      guestProtocol:
                        description: The protocol version of the guest's init.
                        type: integer
              expiresAt:
                description: The deadline. It is set once the VM is up.
                format: date-time
                type: string
              deadline:
                description: The inputs that the deadline was computed from. Only a change of these moves it.
                required:
                - state
                type: object
                properties:
                  ttl:
                    description: When the sandbox expires, and what happens then. A change restarts the clock.
                    type: object
                    x-kubernetes-validations: *id013
                    properties:
                      duration:
                        description: The time that it runs after each start or resume, such as 90s or 1h30m.
                        maxLength: 40
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations: *id014
                      idle:
                        description: The time that it may go without an attached command, a transfer, a connection
                          or a request.
                        maxLength: 40
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations: *id015
                      defaultDuration:
                        description: For a sandbox with neither duration nor idle, in place of its namespace's default-ttl.
                          Use renews such a deadline.
                        maxLength: 40
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations: *id016
                      action:
                        description: Pause keeps memory and disk, and Stop the disk. Delete removes the object,
                          which Git may create again.
                        enum: *id017
                        type: string
                        default: Pause
                      deleteAfter:
                        description: Delete the object once it has been expired for this long.
                        maxLength: 40
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations: *id018
                  state:
                    description: The last value of spec.state.
                    type: string
                  requested:
                    description: The last value of the annotation emberbox.dev/expires-at.
                    type: string
                  woken:
                    description: The last value of the annotation emberbox.dev/woken-at.
                    type: string
                  wokenFor:
                    description: The duration of that wake. It is kept here until the VM is up and the clock starts.
                    type: string
                  renewed:
                    description: The last value of the annotation emberbox.dev/renewed-until.
                    type: string
                  renewsFor:
                    description: How far ahead use keeps the deadline. Only a default deadline has this.
                    type: string
                  expiredAt:
                    description: When the sandbox expired, if it has.
                    format: date-time
                    type: string
              extensions:
                description: How often a deadline that would stop or delete the sandbox has been put off.
                type: integer
              hold:
                description: What keeps the sandbox from following `spec.state`.
                required:
                - reason
                type: object
                properties:
                  reason:
                    description: Its deadline, its node's maintenance, its namespace's caps, or its guest's `poweroff`.
                    enum:
                    - Expired
                    - NodeMaintenance
                    - QuotaExceeded
                    - PoweredOff
                    type: string
                  state:
                    description: The state that the sandbox is held in. If there is none, it is only kept from starting.
                    enum:
                    - Paused
                    - Stopped
                    type: string
              postMortem:
                description: The VM in which it is being read, while that counts against its namespace's caps.
                required:
                - cpu
                - memory
                type: object
                properties:
                  cpu:
                    description: Virtual CPUs.
                    type: integer
                  memory:
                    description: RAM.
                    type: string
              diskCappedAt:
                description: The size that the disk stays at while its namespace's cap has no room for the spec's.
                type: string
              stoppedForMaintenanceAt:
                description: When its node's maintenance last cost it its memory. Setting `state` to Stopped clears
                  this.
                format: date-time
                type: string
              holdChanges:
                description: Rises with each change of `hold` or `diskCappedAt`, and with each rewind. With the
                  generation, it orders the node's requests.
                type: integer
            default:
              observedGeneration: -1
          apiVersion:
            type: string
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63
          message: give a name of 63 characters or fewer
        - rule: '!(has(self.spec.resources) && has(self.spec.resources.disk)) || !has(oldSelf.status) || !has(oldSelf.status.resources)
            || has(self.spec.source.image) || ((has(oldSelf.spec.resources) && has(oldSelf.spec.resources.disk))
            && self.spec.resources.disk == oldSelf.spec.resources.disk) || (!(type(self.spec.resources.disk) ==
            string && self.spec.resources.disk.matches(''^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$''))
            || !quantity(self.spec.resources.disk).isLessThan(quantity(oldSelf.status.resources.disk)))'
          message: 'a disk can only grow: give at least the size that it had, which status.resources.disk shows'
          fieldPath: .spec.resources.disk
        - rule: '!has(self.spec.source.sandbox) || self.spec.source.sandbox != self.metadata.name'
          message: 'a sandbox cannot be a fork of itself: name another'
          fieldPath: .spec.source.sandbox
        - rule: '!has(oldSelf.status) || !has(oldSelf.status.nodeName) || !has(self.spec.nodeSelector) || size(self.spec.nodeSelector)
            == 0 || (has(oldSelf.spec.nodeSelector) && self.spec.nodeSelector == oldSelf.spec.nodeSelector)'
          message: once the sandbox has a node, nodeSelector can only be removed. Use `kubectl sandbox move`
          fieldPath: .spec.nodeSelector
