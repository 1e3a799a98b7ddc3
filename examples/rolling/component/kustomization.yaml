# A Checkpoint or SandboxSet that has the name of a generated ConfigMap gets that ConfigMap's hash too.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configurations: [names.yaml]
