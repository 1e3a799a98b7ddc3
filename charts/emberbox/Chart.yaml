apiVersion: v2
name: emberbox
description: Firecracker microVM sandboxes as Kubernetes resources
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.32.0-0"
