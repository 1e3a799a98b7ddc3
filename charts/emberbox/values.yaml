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
# The lifetime of the certificates that the operator issues, from 400h to 9999h. It renews them halfway.
certificateLifetime: 2160h
# How long the operator and the gateway wait for a node agent's answer.
agentTimeoutSeconds: 15

probes:
  periodSeconds: 10
  timeoutSeconds: 5
  # How long a container may take to start, and how long it may be silent before it is restarted.
  patienceSeconds: 300

# An S3-compatible bucket, in which sandboxes outlive their node and the cluster. See docs/guides/bucket.md.
bucket:
  # Such as s3://NAME or s3://NAME/PREFIX. With none, data stays on the nodes.
  url: ""
  # For any server but AWS, such as https://s3.example.com.
  endpoint: ""
  region: ""
  # A certificate authority to trust for that endpoint, as PEM.
  authority: ""
  # A Secret whose key `keys` has the root key. BACK IT UP: without it, the bucket cannot be read.
  rootKeySecretName: ""
  # How long data that nothing needs stays there.
  grace: 24h
  # Each has a Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or else uses workload identity.
  operator: {secretName: "", serviceAccountAnnotations: {}}
  agent: {secretName: "", serviceAccountAnnotations: {}}

operator:
  # One replica is active, and the others stand by.
  replicas: 2
  leaseSeconds: 15
  # How many sandboxes leave one node at once.
  movesPerNode: 4
  # The limits of each namespace, unless its annotations override them. For example: 1h, 8h, "64", 128Gi, 1Ti.
  limits: {defaultTtl: "", maxTtl: "", maxCpu: "", maxMemory: "", maxDisk: ""}
  metricsPort: 9448
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  hostNetwork: false
  nodeSelector: {}
  tolerations: []

gateway:
  replicas: 2
  # Where users reach the gateway's public port, such as https://sandboxes.example.com. Each sandbox gets
  # subdomains of that host. If this is empty, the port is closed: no requests to guests, and no E2B API.
  publicUrl: ""
  # An Ingress for that host and its subdomains.
  ingress:
    enabled: false
    className: ""
    # By default ingress-nginx refuses a body over 1 MB, buffers streams, and ends them after a quiet minute.
    annotations:
      nginx.ingress.kubernetes.io/proxy-body-size: "0"
      nginx.ingress.kubernetes.io/proxy-buffering: "off"
      nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
      nginx.ingress.kubernetes.io/proxy-read-timeout: "86400"
      nginx.ingress.kubernetes.io/proxy-send-timeout: "86400"
    # A Secret whose certificate covers the host and its subdomains.
    tlsSecretName: ""
  # What E2B's default templates are built from. The build installs what it lacks.
  baseImage: python:3.12-slim
  wakeTimeoutSeconds: 120
  answerTimeoutSeconds: 300
  # These three ports must differ, even while the public one is closed.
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
  # Each node's share for sandboxes, before overcommit. The node agent's pod requests this plus the overhead,
  # so that the scheduler does not give it to other pods.
  sandboxes: {cpu: 2, memoryMiB: 4096}
  # Other shares, by the value of a node's label. For example: m5.metal: {cpu: 90, memoryMiB: 360000}.
  sizes:
    label: node.kubernetes.io/instance-type
    shares: {}
  overhead: {milliCpu: 250, memoryMiB: 512}
  # Set cpu or memory here to request that instead of the sum above.
  requests: {}
  # A directory on each node. It has the node's sandboxes. Without a bucket, that is their only copy.
  dataPath: /var/lib/emberbox
  # The node agent's settings: see docs/reference/configuration.md. Those that the chart sets are refused here.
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
    # For a URL with a password: a Secret with the keys HTTPS_PROXY and HTTP_PROXY. The values above override it.
    secretName: ""
  metricsPort: 9447
  # The time to pause all sandboxes when the node shuts down, if the kubelet allows as much.
  terminationGracePeriodSeconds: 300
  # Pods of lower priority are evicted to free the share for sandboxes. With "", the node agent waits for room.
  priorityClassName: system-node-critical
  # Labels that a node needs in addition to emberbox.dev/sandboxes=true.
  nodeSelector: {}
  tolerations: [{operator: Exists}]

# Closes the operator's and the gateway's pods, but for the ports that they serve.
networkPolicy:
  enabled: true
  # Who may reach the metrics and the gateway's public port, as `from` in a NetworkPolicy. With none, anyone may.
  metricsFrom: []
  publicFrom: []

monitoring:
  # serviceMonitor and alerts need the Prometheus Operator. dashboard needs Grafana's sidecar.
  serviceMonitor: false
  alerts: false
  dashboard: false
  # The labels by which your Prometheus selects monitors and rules.
  labels: {}
  # A Secret whose key `token` has 16 bytes or more. Node agents serve the metrics that name sandboxes only
  # to a request that has this bearer token. The ServiceMonitor sends it.
  tokenSecretName: ""
