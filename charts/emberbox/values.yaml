image:
  # Where you have pushed the image that the Dockerfile builds.
  repository: emberbox
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# json or text.
logFormat: json
# Of the certificates that the operator issues. It renews them halfway. From 400h to 9999h.
certificateLifetime: 2160h
# How long the operator and the gateway wait for an agent's answer.
agentTimeoutSeconds: 15

probes:
  periodSeconds: 10
  timeoutSeconds: 5
  # How long a container may take to start, and how long it may be silent before it is restarted.
  patienceSeconds: 300

operator:
  # One works, and the others stand by.
  replicas: 2
  leaseSeconds: 15
  # For every namespace that has no annotation of its own, such as 1h, 8h, "64", 128Gi and 1Ti.
  limits: {defaultTtl: "", maxTtl: "", maxCpu: "", maxMemory: "", maxDisk: ""}
  metricsPort: 9448
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  hostNetwork: false
  nodeSelector: {}
  tolerations: []

gateway:
  replicas: 2
  # Where users reach the gateway's public port, such as https://sandboxes.example.com. Sandboxes get the
  # names below that host. With none, the port is closed: no requests to guests, and no E2B API.
  publicUrl: ""
  # An Ingress for that host and the names below it.
  ingress:
    enabled: false
    className: ""
    annotations: {}
    # With a certificate for both.
    tlsSecretName: ""
  # What the E2B template `base` boots in a namespace that has no Checkpoint of that name.
  baseImage: python:3.12-slim
  wakeTimeoutSeconds: 120
  answerTimeoutSeconds: 300
  # These three must differ, also while the public one is closed.
  port: 8443
  publicPort: 8080
  metricsPort: 9449
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  # For a cluster whose API server cannot reach pods.
  hostNetwork: false
  nodeSelector: {}
  tolerations: []

agent:
  # Each node's share for sandboxes, before overcommit. The agent's pod requests this and the overhead, so
  # that the scheduler keeps it free of other pods.
  sandboxes: {cpu: 2, memoryMiB: 4096}
  overhead: {milliCpu: 250, memoryMiB: 512}
  # To request another cpu or memory than that sum.
  requests: {}
  # On the node. It has the only copy of the node's sandboxes.
  dataPath: /var/lib/emberbox
  # The agent's own, as docs/reference/configuration.md lists them. Those that the chart sets are refused here.
  settings: {}
  # The text of a containers-registries.conf, for mirrors.
  registriesConf: ""
  # The HTTP proxy for image pulls. Guests, the operator and the gateway do not use it.
  proxy:
    # Such as http://proxy.example.com:3128.
    httpsProxy: ""
    httpProxy: ""
    # Hosts, domains and ranges that are reached directly, with commas between them.
    noProxy: ""
    # For a URL with a password: a Secret with the keys HTTPS_PROXY and HTTP_PROXY. The values above come first.
    secretName: ""
  metricsPort: 9447
  # The time to pause all sandboxes when the node shuts down, if the kubelet allows as much.
  terminationGracePeriodSeconds: 300
  # With this, pods of lower priority are evicted to free the share. With "", the agent waits for room.
  priorityClassName: system-node-critical
  # Besides emberbox.dev/sandboxes=true.
  nodeSelector: {}
  tolerations: [{operator: Exists}]

monitoring:
  # The first two need the Prometheus Operator, and the last Grafana's sidecar.
  serviceMonitor: false
  alerts: false
  dashboard: false
  # Those by which your Prometheus selects monitors and rules.
  labels: {}
  # A Secret whose key `token` has 16 bytes or more. Agents give figures for each sandbox, with its name, only
  # to a request that has this bearer token. The ServiceMonitor sends it.
  tokenSecretName: ""
