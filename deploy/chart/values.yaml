# docs/deployment.md explains how these work together.

# nvidia, amd, intel or cpu. It chooses the image's tag and the device plugin's resource.
vendor: nvidia
# Each replica takes one GPU. To lower this cuts off the sessions on the replicas that go, until those return.
replicas: 1
port: 8470

image:
  repository: tensorwire
  tag: ""  # default: VERSION-VENDOR
  pullPolicy: IfNotPresent
imagePullSecrets: []

gpu:
  # Default: nvidia.com/gpu, amd.com/gpu or gpu.intel.com/i915. Intel's newer GPUs are gpu.intel.com/xe.
  resource: ""
  # A replica that cannot use its GPU fails, with `tensorwire doctor`'s reasons, instead of computing on the CPU.
  required: true
  # AMD and Intel: the number of the nodes' `render` group.
  groups: []
  # NVIDIA, where its runtime is not the nodes' default: usually `nvidia`.
  runtimeClassName: ""

# The server's settings, by their names in docs/server.md and docs/sharing.md.
settings:
  log_format: json

auth:
  # Default: a random one, which upgrades keep.
  token: ""
  # A Secret of yours, in place of the chart's. It holds the key `token`.
  existingSecret: ""
  # If that Secret holds a token file instead, the file's key.
  tokenFileKey: ""

shutdown:
  # From leaving the ready replicas to SIGTERM, so that the proxy has stopped sending new work.
  leaveSeconds: 10
  # For accepted work to finish.
  drainSeconds: 30
  # For sessions to be written to the volume.
  saveSeconds: 120

# Each replica's compiled kernels and saved sessions. Without it they end with the pod.
persistence:
  enabled: true
  size: 220Gi  # the GPU's memory, here up to 80 GB, plus each token's max_parked_bytes
  storageClass: ""

models:
  # A volume of models that every replica mounts read-only, such as {persistentVolumeClaim: {claimName: models}}.
  volume: {}
  # With a volume, the models are also served by gRPC, on this port.
  grpcPort: 8471

groups:
  # Lets sessions on different replicas train together. The image needs the extra `distributed`.
  enabled: false

resources:
  requests: {cpu: "2", memory: 4Gi}
nodeSelector: {}
tolerations: []  # the GPU resource's own taint is tolerated already
affinity: {}
podAnnotations: {}

proxy:
  image: nginxinc/nginx-unprivileged:1.30-alpine  # 1.27.3 or later
  replicas: 2
  workers: 2
  # Connections to the first so many replicas are kept open. Later ones get a connection a request.
  pooledReplicas: 32
  clusterDomain: cluster.local
  resources:
    requests: {cpu: 500m, memory: 128Mi}
  nodeSelector: {}
  tolerations: []

service:
  type: ClusterIP
  annotations: {}

disruptionBudget:
  enabled: true

networkPolicy:
  enabled: true
  # Who may reach the proxy, as NetworkPolicy peers. Empty is everyone.
  clients: []
  # Who may reach the replicas beside the proxy.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  # The controller must neither buffer nor limit bodies. These say so to ingress-nginx.
  annotations:
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
  # A second host name, for the models' gRPC. It needs tlsSecret, whose certificate must have this name too.
  grpcHost: ""
  # Added to the annotations above.
  grpcAnnotations:
    nginx.ingress.kubernetes.io/backend-protocol: GRPC

monitoring:
  # A ServiceMonitor and a PrometheusRule, for the Prometheus Operator, and a ConfigMap for Grafana's sidecar.
  enabled: false
  # What your Prometheus selects those by, such as {release: kube-prometheus-stack}.
  labels: {}

# Only adds replicas. It needs an adapter that serves the metric as a custom metric of pods.
autoscaling:
  enabled: false
  maxReplicas: 8
  metric: tensorwire_sessions
  averageValue: 4
