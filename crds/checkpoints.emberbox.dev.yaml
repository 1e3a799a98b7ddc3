# Generated from crds/emberbox_api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: checkpoints.emberbox.dev
spec:
  group: emberbox.dev
  scope: Namespaced
  names:
    kind: Checkpoint
    singular: checkpoint
    plural: checkpoints
    shortNames:
    - ckpt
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
      jsonPath: .status.nodes[0]
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A sandbox's memory and disk at one moment. It outlives the sandbox, and any number can start
          from it.
        required:
        - spec
        type: object
        properties:
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What the checkpoint should hold.
            required:
            - source
            type: object
            x-kubernetes-validations:
            - fieldPath: .contents
              message: 'contents cannot change: put it back, or create another Checkpoint'
              rule: (has(self.contents) && self.contents == 'Disk') == (has(oldSelf.contents) && oldSelf.contents
                == 'Disk')
            - fieldPath: .warm
              message: 'a warm guest needs memory, and contents: Disk has none'
              rule: '!has(self.warm) || self.warm == 0 || !has(self.contents) || self.contents != ''Disk'''
            properties:
              source:
                description: 'What to capture: exactly one of these. It cannot change.'
                type: object
                x-kubernetes-validations:
                - message: give exactly one of sandbox, template and checkpoint
                  rule: '[has(self.sandbox), has(self.template), has(self.checkpoint)].exists_one(given, given)'
                - message: 'the source cannot change: put it back, or create another object'
                  rule: self == oldSelf
                properties:
                  sandbox:
                    description: 'A Sandbox in this namespace. It is captured once: with its memory if it is running
                      or paused, or as a disk if it is running or stopped.'
                    maxLength: 63
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
                  template:
                    description: A guest to build in a temporary Sandbox, and to capture once its probe has passed.
                    required:
                    - image
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .command
                      message: give command or runEntrypoint, and not both
                      rule: '!has(self.command) || !has(self.runEntrypoint) || !self.runEntrypoint'
                    properties:
                      command:
                        description: Run at each cold boot, and once when a fork or restore is created. The sandbox
                          outlasts it. A change applies at the next cold boot.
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
                        description: Whether the command is started again when it ends, after a wait that doubles
                          from 1 s to 5 min. The default is the source's, or Never. A change applies at once.
                        enum:
                        - Never
                        - OnFailure
                        - Always
                        type: string
                      env:
                        description: Added to the image's or the source's, for every command. A change applies at
                          the next cold boot.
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
                              description: Where the value comes from. It is read when the sandbox starts, and never
                                at a pause or resume.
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
                        description: Usable in the guest, and never readable there. A change applies at once. A
                          fork or restore has its source's unless it gives a list, which may be empty.
                        items:
                          required: &id014
                          - name
                          - hosts
                          type: object
                          x-kubernetes-validations: &id015
                          - message: give env or setTo, or the guest cannot use it
                            rule: has(self.env) || has(self.setTo)
                          - message: give secretKeyRef, and put $(VALUE) in any setTo. Only a constant setTo needs
                              neither
                            rule: has(self.secretKeyRef) == (!has(self.setTo) || self.setTo.contains('$(VALUE)'))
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
                              description: The HTTPS hosts that get the value, in lower case. In *.example.com the
                                star is one label.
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
                              x-kubernetes-validations: &id016
                              - message: HTTP itself needs this header
                                rule: '!(self.lowerAscii().replace(''_'', ''-'') in [''accept-encoding'', ''connection'',
                                  ''content-encoding'', ''content-length'', ''content-type'', ''expect'', ''host'',
                                  ''keep-alive'', ''te'', ''trailer'', ''transfer-encoding'', ''upgrade'', ''forwarded'',
                                  ''x-forwarded-host'', ''x-host'', ''x-original-url'', ''x-rewrite-url'', ''x-http-method'',
                                  ''x-http-method-override'', ''x-method-override''])'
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
                                    description: 'Whole segments: `/v1` covers `/v1/models`, and not `/v10`. The
                                      default is any path.'
                                    maxLength: 256
                                    pattern: ^/[!-~]*$
                                    type: string
                                    x-kubernetes-validations: &id017
                                    - message: 'a prefix has no wildcard: /v1/ covers all below it'
                                      rule: '!self.contains(''*'')'
                              maxItems: 16
                              type: array
                            models:
                              description: The models that may be called, where `*` is any text. A request that
                                names none is then refused.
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
                              description: Where the value comes from. It is read when the sandbox starts, and never
                                at a pause or resume.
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
                              description: In octal. By default a file that exists keeps its mode, and a new one
                                gets "0644".
                              maxLength: 5
                              x-kubernetes-int-or-string: true
                              x-kubernetes-validations:
                              - message: give an octal mode in quotes, such as "0644"
                                rule: 'type(self) == int ? (self >= 0 && self <= 511 && !(self in [400, 440, 444,
                                  500])) : self.matches(''^0?[0-7]{3,4}$'')'
                        maxItems: 64
                        type: array
                        x-kubernetes-list-map-keys:
                        - path
                        x-kubernetes-list-type: map
                      user:
                        description: Who runs commands, as NAME, UID or either with `:GROUP`. The default is the
                          image's or the source's. A change applies at the next cold boot.
                        maxLength: 256
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: give a name or a number, such as app, 1000 or app:staff
                          rule: 'type(self) == int ? (self >= 0) : self.matches(''^[a-zA-Z0-9_][-.a-zA-Z0-9_@$]*(:[a-zA-Z0-9_][-.a-zA-Z0-9_@$]*)?$'')'
                      workingDir:
                        description: 'Where commands run: an absolute path, which is made if it is missing. The
                          default is the image''s or the source''s. A change applies at the next cold boot.'
                        maxLength: 1024
                        pattern: ^/[^\x00]*$
                        type: string
                      readinessProbe:
                        description: The sandbox is not Ready until this has passed, once, after a cold boot or
                          a copy.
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
                        description: Commands to run around a capture. One that fails is run again, so it should
                          be safe to repeat.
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
                            description: After each resume, and in each copy. The sandbox is not Running until it
                              has succeeded.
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
                        description: A change applies at once. A fork or restore has its source's ingress, unless
                          it gives its own.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        properties:
                          egress:
                            description: 'What the guest may reach. The first that applies decides: the node''s
                              deny list, allowOut, denyOut, allowInternetAccess. A fork or restore inherits each
                              field that it leaves out.'
                            type: object
                            x-kubernetes-validations: &id010
                            - fieldPath: .allowOut
                              message: 'domains restrict nothing while all else is allowed: set allowInternetAccess
                                to false, or add 0.0.0.0/0 to denyOut'
                              rule: '!has(self.allowOut) || !self.allowOut.exists(each, each.matches(''^([*][.])?([_a-zA-Z0-9]([-_a-zA-Z0-9]{0,61}[a-zA-Z0-9])?[.])*[a-zA-Z]([-_a-zA-Z0-9]{0,61}[a-zA-Z0-9])?$''))
                                || !has(self.allowInternetAccess) || !self.allowInternetAccess || (has(self.denyOut)
                                && self.denyOut.exists(each, !each.contains('':'')))'
                            x-kubernetes-preserve-unknown-fields: true
                            properties:
                              allowInternetAccess:
                                description: Whether an address that no list names may be reached. Left out, it
                                  is false if allowOut does more than make exceptions to denyOut, and otherwise
                                  the source's, or true.
                                type: boolean
                              allowOut:
                                description: IPv4 addresses and ranges, on any port. Domains, exact or as *.example.com,
                                  on ports 80 and 443.
                                items:
                                  maxLength: 253
                                  type: string
                                  x-kubernetes-validations: &id011
                                  - message: give an IPv4 address, a range such as 192.0.2.0/24, or a domain such
                                      as example.com or *.example.com, with no scheme, port or path. IPv6 cannot
                                      be allowed
                                    rule: self.matches('^((25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])[.]){3}(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])(/(3[0-2]|[12]?[0-9]))?$')
                                      || self.matches('^([*][.])?([_a-zA-Z0-9]([-_a-zA-Z0-9]{0,61}[a-zA-Z0-9])?[.])*[a-zA-Z]([-_a-zA-Z0-9]{0,61}[a-zA-Z0-9])?$')
                                maxItems: 256
                                type: array
                              denyOut:
                                description: Addresses and ranges. In a fork or restore they add to the source's.
                                items:
                                  maxLength: 253
                                  type: string
                                  x-kubernetes-validations: &id012
                                  - message: 'a domain cannot be denied, since its addresses would stay open: deny
                                      0.0.0.0/0, and list what is wanted in allowOut'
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
                                description: Let requests and commands wake the sandbox when it has expired, and
                                  keep it awake.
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
                        description: The size of the VM. A change applies at the next cold boot. A fork or restore
                          starts with its source's size, and keeps whatever it leaves out here.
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
                            description: Writable space on top of the image, 64Mi to 1Ti. It can only grow. For
                              an image the default is 4Gi.
                            maxLength: 24
                            x-kubernetes-int-or-string: true
                            x-kubernetes-validations:
                            - message: give a number and a unit, such as 512Mi or 2Gi
                              rule: (type(self) == string && self.matches('^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$'))
                            - message: give a size from 64Mi to 1Ti; 1M is less than 1Mi
                              rule: '!(type(self) == string && self.matches(''^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$''))
                                || (!quantity(self).isLessThan(quantity(''64Mi'')) && !quantity(self).isGreaterThan(quantity(''1Ti'')))'
                      imagePullSecrets:
                        description: Secrets with logins for the image's registry. They are not read after the image
                          has been pulled.
                        items:
                          required:
                          - name
                          type: object
                          properties:
                            name:
                              description: A Secret in this namespace, such as `kubectl create secret docker-registry`
                                makes.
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
                        - message: 'give labels of letters, digits, ''-'', ''_'' and ''.'', such as example.com/team:
                            red'
                          rule: self.all(key, !format.qualifiedName().validate(key).hasValue() && !format.labelValue().validate(self[key]).hasValue())
                      tolerations:
                        description: Taints that the node may have, as for a Pod. They count only at placement,
                          and a copy needs none.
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
                      image:
                        description: An OCI image to boot, such as `python:3.12-slim`.
                        maxLength: 512
                        type: string
                        x-kubernetes-validations:
                        - message: give an image reference in lower case and with no scheme, such as python:3.12-slim
                          rule: self.matches('^([a-zA-Z0-9]([-a-zA-Z0-9]*[a-zA-Z0-9])?([.][a-zA-Z0-9]([-a-zA-Z0-9]*[a-zA-Z0-9])?)*(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[a-zA-Z0-9_][-.a-zA-Z0-9_]{0,127})?(@sha256:[a-f0-9]{64})?$')
                      stages:
                        description: Built first and in order, for `steps` to copy from.
                        items:
                          description: A guest that is built only so that later steps can copy from it.
                          required:
                          - name
                          - image
                          type: object
                          properties:
                            name:
                              description: What those steps call it.
                              maxLength: 63
                              pattern: ^[a-z0-9][-._a-z0-9]*$
                              type: string
                            image:
                              description: The OCI image that it starts from.
                              maxLength: 512
                              type: string
                              x-kubernetes-validations:
                              - message: give an image reference in lower case and with no scheme, such as python:3.12-slim
                                rule: self.matches('^([a-zA-Z0-9]([-a-zA-Z0-9]*[a-zA-Z0-9])?([.][a-zA-Z0-9]([-a-zA-Z0-9]*[a-zA-Z0-9])?)*(:[0-9]+)?/)?[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*(/[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*)*(:[a-zA-Z0-9_][-.a-zA-Z0-9_]{0,127})?(@sha256:[a-f0-9]{64})?$')
                            steps:
                              description: As the template's.
                              items:
                                description: One action, or `user` alone.
                                type: object
                                x-kubernetes-validations: &id004
                                - message: give exactly one of run, copy, env, arg, workingDir, entrypoint, cmd
                                    and user. Only run can have a user beside it
                                  rule: '[has(self.run), has(self.copy), has(self.env), has(self.arg), has(self.workingDir),
                                    has(self.entrypoint), has(self.cmd), has(self.user) && !has(self.run)].exists_one(given,
                                    given)'
                                - message: only a step with run can have a shell or secrets
                                  rule: has(self.run) || !(has(self.shell) || has(self.secrets))
                                properties:
                                  run:
                                    description: A script. What it leaves running is killed.
                                    maxLength: 65536
                                    pattern: ^[^\x00]*$
                                    type: string
                                  shell:
                                    description: What the script is given to, as the last argument. The default
                                      is `[/bin/sh, -c]`.
                                    items:
                                      pattern: ^[^\x00]*$
                                      type: string
                                    maxItems: 4096
                                    type: array
                                  secrets:
                                    description: Values from Secrets, for this script alone.
                                    items:
                                      description: A value that only this step can read. It is in neither the result
                                        nor the cache.
                                      required: &id005
                                      - secretKeyRef
                                      type: object
                                      x-kubernetes-validations: &id006
                                      - message: give env, path or both
                                        rule: has(self.env) || has(self.path)
                                      properties:
                                        secretKeyRef:
                                          description: One key of an object in this namespace.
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
                                          description: The variable that has it.
                                          maxLength: 253
                                          pattern: ^[ -<>-~]+$
                                          type: string
                                        path:
                                          description: The file that has it.
                                          maxLength: 1024
                                          pattern: ^/[^\x00]*[^/\x00]$
                                          type: string
                                    maxItems: 16
                                    type: array
                                  user:
                                    description: With `run`, who runs that script. Alone, who runs the later steps
                                      and the sandboxes' commands.
                                    maxLength: 1024
                                    minLength: 1
                                    pattern: ^[^\x00]*$
                                    type: string
                                  copy:
                                    description: Copy files into the guest. A directory's content is copied, and
                                      not the directory itself.
                                    required: &id007
                                    - from
                                    - to
                                    type: object
                                    x-kubernetes-validations: &id008
                                    - message: give exactly one of context and stage
                                      rule: '[has(self.context), has(self.stage)].exists_one(given, given)'
                                    properties:
                                      context:
                                        description: An archive that `kubectl sandbox build` has uploaded.
                                        maxLength: 71
                                        pattern: ^(sha256|e2b):[0-9a-f]{64}$
                                        type: string
                                      stage:
                                        description: An earlier stage.
                                        maxLength: 63
                                        pattern: ^[a-z0-9][-._a-z0-9]*$
                                        type: string
                                      from:
                                        description: A path there, which may have wildcards.
                                        maxLength: 1024
                                        minLength: 1
                                        pattern: ^[^\x00]*$
                                        type: string
                                      to:
                                        description: The destination. A file goes into it if it is a directory,
                                          or ends in a slash.
                                        maxLength: 1024
                                        minLength: 1
                                        pattern: ^[^\x00]*$
                                        type: string
                                      owner:
                                        description: NAME, UID or either with `:GROUP`. By default files keep the
                                          owner that they have in the source.
                                        maxLength: 1024
                                        minLength: 1
                                        pattern: ^[^\x00]*$
                                        type: string
                                      mode:
                                        description: In octal, for all that is copied.
                                        maxLength: 5
                                        x-kubernetes-int-or-string: true
                                        x-kubernetes-validations: &id009
                                        - message: give an octal mode in quotes, such as "0644"
                                          rule: 'type(self) == int ? (self >= 0 && self <= 511 && !(self in [400,
                                            440, 444, 500])) : self.matches(''^0?[0-7]{3,4}$'')'
                                      extract:
                                        description: The source is a plain tar archive, whose content is to be copied.
                                        type: boolean
                                  env:
                                    description: A variable for the later steps, and for the sandboxes.
                                    required: &id003
                                    - name
                                    type: object
                                    properties:
                                      name:
                                        description: Printable ASCII, without `=`.
                                        maxLength: 253
                                        pattern: ^[ -<>-~]+$
                                        type: string
                                      value:
                                        description: Its value.
                                        default: ''
                                        maxLength: 32768
                                        pattern: ^[^\x00]*$
                                        type: string
                                  arg:
                                    description: A variable for the later steps alone.
                                    required: *id003
                                    type: object
                                    properties:
                                      name:
                                        description: Printable ASCII, without `=`.
                                        maxLength: 253
                                        pattern: ^[ -<>-~]+$
                                        type: string
                                      value:
                                        description: Its value.
                                        default: ''
                                        maxLength: 32768
                                        pattern: ^[^\x00]*$
                                        type: string
                                  workingDir:
                                    description: Where the later steps and the sandboxes' commands run. It is made
                                      if it is missing.
                                    maxLength: 1024
                                    minLength: 1
                                    pattern: ^[^\x00]*$
                                    type: string
                                  entrypoint:
                                    description: In place of the image's, for `runEntrypoint`.
                                    items:
                                      pattern: ^[^\x00]*$
                                      type: string
                                    maxItems: 4096
                                    type: array
                                  cmd:
                                    description: In place of the image's default arguments, for `runEntrypoint`.
                                    items:
                                      pattern: ^[^\x00]*$
                                      type: string
                                    maxItems: 4096
                                    type: array
                                  expand:
                                    description: Read quotes and `$NAME` in values, paths and users as a Dockerfile
                                      does. A script is left alone.
                                    type: boolean
                                  cache:
                                    description: With false, this step and those after it run again.
                                    type: boolean
                                  name:
                                    description: What the log and the status call it.
                                    maxLength: 200
                                    pattern: ^[^\x00]*$
                                    type: string
                              maxItems: 256
                              type: array
                        maxItems: 16
                        type: array
                        x-kubernetes-list-map-keys:
                        - name
                        x-kubernetes-list-type: map
                      steps:
                        description: Changes to the image, made in order and cached one by one. The guest then boots
                          from the result.
                        items:
                          description: One action, or `user` alone.
                          type: object
                          x-kubernetes-validations: *id004
                          properties:
                            run:
                              description: A script. What it leaves running is killed.
                              maxLength: 65536
                              pattern: ^[^\x00]*$
                              type: string
                            shell:
                              description: What the script is given to, as the last argument. The default is `[/bin/sh,
                                -c]`.
                              items:
                                pattern: ^[^\x00]*$
                                type: string
                              maxItems: 4096
                              type: array
                            secrets:
                              description: Values from Secrets, for this script alone.
                              items:
                                description: A value that only this step can read. It is in neither the result nor
                                  the cache.
                                required: *id005
                                type: object
                                x-kubernetes-validations: *id006
                                properties:
                                  secretKeyRef:
                                    description: One key of an object in this namespace.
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
                                    description: The variable that has it.
                                    maxLength: 253
                                    pattern: ^[ -<>-~]+$
                                    type: string
                                  path:
                                    description: The file that has it.
                                    maxLength: 1024
                                    pattern: ^/[^\x00]*[^/\x00]$
                                    type: string
                              maxItems: 16
                              type: array
                            user:
                              description: With `run`, who runs that script. Alone, who runs the later steps and
                                the sandboxes' commands.
                              maxLength: 1024
                              minLength: 1
                              pattern: ^[^\x00]*$
                              type: string
                            copy:
                              description: Copy files into the guest. A directory's content is copied, and not the
                                directory itself.
                              required: *id007
                              type: object
                              x-kubernetes-validations: *id008
                              properties:
                                context:
                                  description: An archive that `kubectl sandbox build` has uploaded.
                                  maxLength: 71
                                  pattern: ^(sha256|e2b):[0-9a-f]{64}$
                                  type: string
                                stage:
                                  description: An earlier stage.
                                  maxLength: 63
                                  pattern: ^[a-z0-9][-._a-z0-9]*$
                                  type: string
                                from:
                                  description: A path there, which may have wildcards.
                                  maxLength: 1024
                                  minLength: 1
                                  pattern: ^[^\x00]*$
                                  type: string
                                to:
                                  description: The destination. A file goes into it if it is a directory, or ends
                                    in a slash.
                                  maxLength: 1024
                                  minLength: 1
                                  pattern: ^[^\x00]*$
                                  type: string
                                owner:
                                  description: NAME, UID or either with `:GROUP`. By default files keep the owner
                                    that they have in the source.
                                  maxLength: 1024
                                  minLength: 1
                                  pattern: ^[^\x00]*$
                                  type: string
                                mode:
                                  description: In octal, for all that is copied.
                                  maxLength: 5
                                  x-kubernetes-int-or-string: true
                                  x-kubernetes-validations: *id009
                                extract:
                                  description: The source is a plain tar archive, whose content is to be copied.
                                  type: boolean
                            env:
                              description: A variable for the later steps, and for the sandboxes.
                              required: *id003
                              type: object
                              properties:
                                name:
                                  description: Printable ASCII, without `=`.
                                  maxLength: 253
                                  pattern: ^[ -<>-~]+$
                                  type: string
                                value:
                                  description: Its value.
                                  default: ''
                                  maxLength: 32768
                                  pattern: ^[^\x00]*$
                                  type: string
                            arg:
                              description: A variable for the later steps alone.
                              required: *id003
                              type: object
                              properties:
                                name:
                                  description: Printable ASCII, without `=`.
                                  maxLength: 253
                                  pattern: ^[ -<>-~]+$
                                  type: string
                                value:
                                  description: Its value.
                                  default: ''
                                  maxLength: 32768
                                  pattern: ^[^\x00]*$
                                  type: string
                            workingDir:
                              description: Where the later steps and the sandboxes' commands run. It is made if
                                it is missing.
                              maxLength: 1024
                              minLength: 1
                              pattern: ^[^\x00]*$
                              type: string
                            entrypoint:
                              description: In place of the image's, for `runEntrypoint`.
                              items:
                                pattern: ^[^\x00]*$
                                type: string
                              maxItems: 4096
                              type: array
                            cmd:
                              description: In place of the image's default arguments, for `runEntrypoint`.
                              items:
                                pattern: ^[^\x00]*$
                                type: string
                              maxItems: 4096
                              type: array
                            expand:
                              description: Read quotes and `$NAME` in values, paths and users as a Dockerfile does.
                                A script is left alone.
                              type: boolean
                            cache:
                              description: With false, this step and those after it run again.
                              type: boolean
                            name:
                              description: What the log and the status call it.
                              maxLength: 200
                              pattern: ^[^\x00]*$
                              type: string
                        maxItems: 256
                        type: array
                      setup:
                        description: Scripts for `sh -c`, run in order as `user`, after `files` and before `command`.
                        items:
                          maxLength: 32768
                          pattern: ^[^\x00]*$
                          type: string
                        maxItems: 64
                        type: array
                      setupEgress:
                        description: What `steps` and `setup` may reach, in place of `network.egress`. No sandbox
                          inherits it.
                        type: object
                        x-kubernetes-validations: *id010
                        x-kubernetes-preserve-unknown-fields: true
                        properties:
                          allowInternetAccess:
                            description: Whether an address that no list names may be reached. Left out, it is false
                              if allowOut does more than make exceptions to denyOut, and otherwise the source's,
                              or true.
                            type: boolean
                          allowOut:
                            description: IPv4 addresses and ranges, on any port. Domains, exact or as *.example.com,
                              on ports 80 and 443.
                            items:
                              maxLength: 253
                              type: string
                              x-kubernetes-validations: *id011
                            maxItems: 256
                            type: array
                          denyOut:
                            description: Addresses and ranges. In a fork or restore they add to the source's.
                            items:
                              maxLength: 253
                              type: string
                              x-kubernetes-validations: *id012
                            maxItems: 256
                            type: array
                      waitFor:
                        description: A script that is run each second once `command` has started. The capture waits
                          until it succeeds.
                        maxLength: 32768
                        pattern: ^[^\x00]*$
                        type: string
                      timeout:
                        description: The longest that the build may take, from the boot to the capture.
                        default: 1h
                        maxLength: 40
                        x-kubernetes-int-or-string: true
                        x-kubernetes-validations:
                        - message: give hours, minutes and seconds, such as 90s, 1h30m or 48h, from 1s to 87600h
                          rule: (type(self) == string && self != '' && self.matches('^(?:([0-9]{1,5}(?:[.][0-9]{1,3})?)h)?(?:([0-9]{1,7}(?:[.][0-9]{1,3})?)m)?(?:([0-9]{1,9}(?:[.][0-9]{1,3})?)s)?$')
                            && duration(self) >= duration('1s') && duration(self) <= duration('87600h'))
                  checkpoint:
                    description: Another Checkpoint in this namespace, whose content it shares.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
              contents:
                description: Full, the default, is memory and disk. Disk has no memory, and boots on any node.
                enum:
                - Full
                - Disk
                type: string
              durability:
                description: 'Bucket: it is uploaded. Node: it is not. By default it follows its source, and a template
                  has Bucket where the cluster has one.'
                enum: &id013
                - Bucket
                - Node
                type: string
              volume:
                description: Set by the operator on a Checkpoint that has this SandboxVolume's content, and no machine.
                maxLength: 63
                pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                type: string
              prefetch:
                description: Keep a copy ready on each matching node. Without this, copies are made when they are
                  needed.
                type: object
                properties:
                  nodeSelector:
                    description: The labels that a node must have. With none, every node that can restore it matches.
                    additionalProperties:
                      type: string
                    maxProperties: 64
                    type: object
              warm:
                description: How many restored guests wait on each node that has a copy, so that starts are quicker.
                  By default a template gets a few while it is in steady use, unless it has a command and no probe
                  or `waitFor`.
                maximum: 32
                minimum: 0
                type: integer
              deleteAfter:
                description: Delete the object this long after its capture.
                maxLength: 40
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: give hours, minutes and seconds, such as 90s, 1h30m or 48h, from 1s to 87600h
                  rule: (type(self) == string && self != '' && self.matches('^(?:([0-9]{1,5}(?:[.][0-9]{1,3})?)h)?(?:([0-9]{1,7}(?:[.][0-9]{1,3})?)m)?(?:([0-9]{1,9}(?:[.][0-9]{1,3})?)s)?$')
                    && duration(self) >= duration('1s') && duration(self) <= duration('87600h'))
          status:
            description: What the checkpoint holds now.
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
                enum: *id013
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
                - Capturing
                - Ready
                - Failed
                type: string
              source:
                description: The source in one word, for tables.
                type: string
              nodes:
                description: The nodes that have a copy. The first one's copy never expires.
                items:
                  type: string
                type: array
              bytes:
                description: The space its files take, counting blocks that it shares with others.
                format: int64
                type: integer
              digests:
                description: SHA-256 digests. Those of memory and disk are taken over their tables of chunk digests.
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
              resources:
                description: The size that the VM has.
                required:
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
                      required:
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
                description: The rules that a sandbox made from it inherits.
                type: object
                x-kubernetes-preserve-unknown-fields: true
                properties:
                  egress:
                    description: 'What the guest may reach. The first that applies decides: the node''s deny list,
                      allowOut, denyOut, allowInternetAccess. A fork or restore inherits each field that it leaves
                      out.'
                    type: object
                    x-kubernetes-validations: *id010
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
                          x-kubernetes-validations: *id011
                        maxItems: 256
                        type: array
                      denyOut:
                        description: Addresses and ranges. In a fork or restore they add to the source's.
                        items:
                          maxLength: 253
                          type: string
                          x-kubernetes-validations: *id012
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
              credentials:
                description: Those that a sandbox made from it inherits.
                items:
                  required: *id014
                  type: object
                  x-kubernetes-validations: *id015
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
                      x-kubernetes-validations: *id016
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
                            x-kubernetes-validations: *id017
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
              capturedAt:
                description: When it became Ready.
                format: date-time
                type: string
              builtOn:
                description: The node that has the log of a template's build.
                type: string
              rebuilds:
                description: How often a template has been built again, because its node was gone or had changed.
                type: integer
              rebuiltBecause:
                description: The cause of the latest rebuild.
                type: string
              lostBuilds:
                description: How many builds in a row have lost their VM.
                type: integer
              buildFailed:
                description: True once a template's build has been given up. The Stalled condition says why.
                type: boolean
            default:
              observedGeneration: -1
          apiVersion:
            type: string
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63
          message: give a name of 63 characters or fewer
