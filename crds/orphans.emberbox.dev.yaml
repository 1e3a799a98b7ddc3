# Generated from crds/emberbox_api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: orphans.emberbox.dev
spec:
  group: emberbox.dev
  scope: Namespaced
  names:
    kind: Orphan
    singular: orphan
    plural: orphans
  versions:
  - name: v1alpha1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Kind
      type: string
      jsonPath: .spec.kind
    - name: Object
      type: string
      jsonPath: .spec.name
    - name: Phase
      type: string
      jsonPath: .spec.phase
    - name: Node
      type: string
      jsonPath: .spec.node
    - name: Saved
      type: string
      jsonPath: .spec.savedAt
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        description: 'The data of a Sandbox or Checkpoint whose object is gone, though it was never deleted. It
          is named after that object''s UID. Deleting this object frees nothing: use `kubectl sandbox recover`.'
        required:
        - spec
        type: object
        properties:
          kind:
            type: string
          metadata:
            type: object
          spec:
            description: What there is, and where.
            required:
            - kind
            - name
            - phase
            type: object
            properties:
              kind:
                description: Sandbox or Checkpoint.
                enum:
                - Sandbox
                - Checkpoint
                type: string
              name:
                description: The name that its object had.
                type: string
              phase:
                description: The phase that it is in.
                type: string
              node:
                description: The node that has its newest state. With none, that is in the bucket.
                type: string
              savedAt:
                description: The moment that a recovery brings back.
                format: date-time
                type: string
              original:
                description: An object as its owner wrote it.
                required:
                - spec
                type: object
                properties:
                  spec:
                    description: Its spec.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                  labels:
                    description: Its labels.
                    additionalProperties:
                      type: string
                    type: object
                  annotations:
                    description: Those of its annotations that describe it.
                    additionalProperties:
                      type: string
                    type: object
                  owner:
                    description: The object that had made it, as KIND/NAME.
                    type: string
          apiVersion:
            type: string
