# A fork of the sandbox `dev` of sandbox.yaml. It starts with the same processes and the same files.
apiVersion: emberbox.dev/v1alpha1
kind: Sandbox
metadata: {name: experiment}
spec:
  source: {sandbox: dev}
