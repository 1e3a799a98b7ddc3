# Generated from crds/emberbox_api by `make generate`. Do not edit.
emberbox-operator:
  ClusterRole:
  - apiGroups:
    - emberbox.dev
    resources:
    - sandboxes
    - checkpoints
    - sandboxsets
    - sandboxvolumes
    verbs:
    - get
    - list
    - watch
    - patch
  - apiGroups:
    - emberbox.dev
    resources:
    - sandboxes
    - checkpoints
    verbs:
    - create
    - delete
    - fork
  - apiGroups:
    - emberbox.dev
    resources:
    - sandboxes/finalizers
    - checkpoints/finalizers
    - sandboxsets/finalizers
    - sandboxvolumes/finalizers
    verbs:
    - update
  - apiGroups:
    - emberbox.dev
    resources:
    - sandboxes/status
    - checkpoints/status
    - sandboxsets/status
    - sandboxvolumes/status
    verbs:
    - patch
  - apiGroups:
    - emberbox.dev
    resources:
    - orphans
    verbs:
    - get
    - list
    - watch
    - create
    - patch
    - delete
  - apiGroups:
    - ''
    resources:
    - nodes
    verbs:
    - get
    - list
    - watch
    - patch
  - apiGroups:
    - ''
    resources:
    - namespaces
    verbs:
    - list
    - watch
  - apiGroups:
    - discovery.k8s.io
    resources:
    - endpointslices
    verbs:
    - list
    - watch
    resourceNames:
    - kubernetes
  - apiGroups:
    - ''
    resources:
    - events
    verbs:
    - create
  - apiGroups:
    - ''
    resources:
    - secrets
    - configmaps
    verbs:
    - get
  - apiGroups:
    - apiregistration.k8s.io
    resources:
    - apiservices
    verbs:
    - get
    - patch
    resourceNames:
    - v1alpha1.connect.emberbox.dev
  Role:
  - apiGroups:
    - coordination.k8s.io
    resources:
    - leases
    verbs:
    - get
    - create
    - update
  - apiGroups:
    - ''
    resources:
    - pods
    verbs:
    - list
    - watch
    - create
    - patch
    - delete
  - apiGroups:
    - ''
    resources:
    - configmaps
    verbs:
    - create
    - patch
    - delete
    resourceNames:
    - emberbox-bucket-status
  - apiGroups:
    - ''
    resources:
    - secrets
    verbs:
    - create
  - apiGroups:
    - ''
    resources:
    - secrets
    verbs:
    - update
    resourceNames:
    - emberbox-authority
    - emberbox-agent
    - emberbox-gateway
    - emberbox-gateway-serving
emberbox-gateway:
  ClusterRole:
  - apiGroups:
    - emberbox.dev
    resources:
    - sandboxes
    verbs:
    - get
    - list
    - watch
    - patch
  - apiGroups:
    - emberbox.dev
    resources:
    - checkpoints
    verbs:
    - get
  - apiGroups:
    - ''
    resources:
    - nodes
    verbs:
    - get
    - list
  - apiGroups:
    - authorization.k8s.io
    resources:
    - subjectaccessreviews
    verbs:
    - create
  Role:
  - apiGroups:
    - ''
    resources:
    - configmaps
    verbs:
    - list
    - watch
