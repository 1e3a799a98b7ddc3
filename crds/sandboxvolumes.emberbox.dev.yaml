# Generated from crds/emberbox_api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: sandboxvolumes.emberbox.dev
spec:
  group: emberbox.dev
  scope: Namespaced
  names:
    kind: SandboxVolume
    singular: sandboxvolume
    plural: sandboxvolumes
    shortNames:
    - sbxvol
    categories:
    - emberbox
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Size
      type: string
      jsonPath: .status.size
    - name: Writer
      type: string
      jsonPath: .status.writer.name
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: A disk that outlives sandboxes, and follows its holder to any node.
        required:
        - spec
        type: object
        properties:
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What the volume should be.
            required:
            - size
            type: object
            x-kubernetes-validations:
            - fieldPath: .size
              message: a volume can only grow
              rule: (!(type(self.size) == string && self.size.matches('^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$'))
                || !quantity(self.size).isLessThan(quantity(oldSelf.size)))
            - message: 'the source cannot change: create another volume'
              rule: 'has(self.source) ? has(oldSelf.source) && self.source == oldSelf.source : !has(oldSelf.source)'
            properties:
              size:
                description: It can grow, which its next holder sees.
                maxLength: 24
                x-kubernetes-int-or-string: true
                x-kubernetes-validations:
                - message: give a number and a unit, such as 512Mi or 2Gi
                  rule: (type(self) == string && self.matches('^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$'))
                - message: give a size from 64Mi to 1Ti; 1M is less than 1Mi
                  rule: '!(type(self) == string && self.matches(''^([0-9]{1,12}(?:[.][0-9]{1,6})?)(Ki|Mi|Gi|Ti|k|M|G|T)$''))
                    || (!quantity(self).isLessThan(quantity(''64Mi'')) && !quantity(self).isGreaterThan(quantity(''1Ti'')))'
              source:
                description: What the volume starts with. It cannot change.
                required:
                - volume
                type: object
                properties:
                  volume:
                    description: A SandboxVolume in this namespace to clone, once it has no writer.
                    maxLength: 63
                    pattern: ^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$
                    type: string
              durability:
                description: 'Bucket: each version is uploaded. Node: none is. The default is Bucket where the cluster
                  has one.'
                enum:
                - Bucket
                - Node
                type: string
          status:
            description: What the volume is now.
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
              size:
                description: What its namespace has granted.
                type: string
              version:
                description: Rises each time that a writer gives it back.
                default: 0
                type: integer
              checkpoint:
                description: The Checkpoint with that version. A volume that has never had a writer has none.
                type: string
              durableAt:
                description: The moment that the bucket can bring back.
                format: date-time
                type: string
              writer:
                description: A Sandbox that has the volume.
                required: &id001
                - name
                - uid
                - lease
                type: object
                properties:
                  name:
                    description: Its name.
                    type: string
                  uid:
                    description: Its UID.
                    type: string
                  lease:
                    description: Names this use of the volume. It begins with the version that the holder got.
                    type: string
                  savingTo:
                    description: The Checkpoint that gets its writes, once it has stopped.
                    type: string
              readers:
                description: The sandboxes that have it read-only.
                items:
                  description: A Sandbox that has the volume.
                  required: *id001
                  type: object
                  properties:
                    name:
                      description: Its name.
                      type: string
                    uid:
                      description: Its UID.
                      type: string
                    lease:
                      description: Names this use of the volume. It begins with the version that the holder got.
                      type: string
                    savingTo:
                      description: The Checkpoint that gets its writes, once it has stopped.
                      type: string
                type: array
            default:
              observedGeneration: -1
          apiVersion:
            type: string
        x-kubernetes-validations:
        - rule: size(self.metadata.name) <= 63
          message: give a name of 63 characters or fewer
