# Captures the sandbox `dev` of sandbox.yaml in a Checkpoint, and starts another sandbox from that.
apiVersion: emberbox.dev/v1alpha1
kind: Checkpoint
metadata: {name: base}
spec:
  source: {sandbox: dev}
---
apiVersion: emberbox.dev/v1alpha1
kind: Sandbox
metadata: {name: from-base}
spec:
  source: {checkpoint: base}
