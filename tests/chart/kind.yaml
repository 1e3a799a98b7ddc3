# One node, which sees this machine's /dev/kvm as any privileged container does.
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
nodes:
  - role: control-plane
    labels: {emberbox.dev/sandboxes: "true"}
    extraPortMappings:
      - {containerPort: 8080, hostPort: 18080, listenAddress: 127.0.0.1}
