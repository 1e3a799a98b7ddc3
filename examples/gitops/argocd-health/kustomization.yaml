# List this directory under `components` in the kustomization that installs Argo CD.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
- name: argocd-cm
  behavior: merge
  files:
  - resource.customizations.health.emberbox.dev_Sandbox=health.lua
  - resource.customizations.health.emberbox.dev_Checkpoint=health.lua
  - resource.customizations.health.emberbox.dev_SandboxSet=health.lua
  - resource.customizations.health.emberbox.dev_SandboxVolume=health.lua
