nameReference:
- kind: ConfigMap
  version: v1
  fieldSpecs:
  - {group: emberbox.dev, kind: Checkpoint, path: metadata/name}
  - {group: emberbox.dev, kind: SandboxSet, path: metadata/name}
  - {group: emberbox.dev, kind: SandboxSet, path: spec/template/spec/source/checkpoint}
