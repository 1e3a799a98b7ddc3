apiVersion: emberbox.dev/v1alpha1
kind: SandboxSet
metadata: {name: site}
spec:
  replicas: 2
  template:
    metadata:
      labels: {app: site}
    spec:
      source: {checkpoint: site}
