# A sandbox that boots from an image. fork.yaml and checkpoint.yaml copy it.
apiVersion: emberbox.dev/v1alpha1
kind: Sandbox
metadata: {name: dev}
spec:
  source: {image: emberbox.local/busybox}
  resources: {cpu: 1, memory: 256Mi, disk: 1Gi}
