# A value that the chart does not know is refused.

# You build and push the three images, as PREFIX-registry, PREFIX-gateway and PREFIX-worker.
image:
  prefix: kvrelay
  # Empty: the chart's appVersion.
  tag: ""
  pullSecrets: []

secrets:
  # A Secret of yours, in place of the four values below. Its keys are KVRELAY_CLUSTER_TOKEN,
  # KVRELAY_API_KEY, KVRELAY_REDIS_URL and, if you want it, HF_TOKEN. It needs redis.enabled off.
  existing: ""
  # Required. At least 16 characters, such as from `openssl rand -hex 16`.
  clusterToken: ""
  # Required, unless gateway.insecure is on.
  apiKey: ""
  hfToken: ""
  # Required if redis.enabled is off.
  redisUrl: ""
  # A Secret with tls.crt, tls.key and ca.crt for the name below. The fleet then uses that authority
  # for its mutual TLS, in place of the one that it derives from the token.
  clusterTls: ""
  clusterTlsName: kvrelay

# One server that stores nothing. Requests go on while it restarts. It also takes nodeSelector,
# tolerations, affinity and priorityClassName.
redis:
  enabled: true
  image: redis:7-alpine

registry:
  replicas: 2
  env: {}
  resources:
    requests: {cpu: 250m, memory: 256Mi}

gateway:
  replicas: 2
  drainSeconds: 120
  serviceType: ClusterIP
  # Lets it serve without an API key, as behind a proxy that checks clients.
  insecure: false
  # The memory request is this for the requests that it holds, and 512 MiB for all else.
  env: {KVRELAY_REQUEST_MEMORY_MIB: "2048"}
  resources:
    requests: {cpu: "1", memory: 2560Mi}

# What every pool has, unless it says otherwise.
worker:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  vllmFlags: []
  # Unset, a decode pool has 2, so that its streams outlive an eviction, and a prefill pool 1.
  # replicas: 2
  # Above 1, each replica is this many pods, and the pool is a LeaderWorkerSet. They hold one engine.
  nodes: 1
  # Above 0, each of those pods holds this many data-parallel engines instead.
  dataParallelPerNode: 0
  drainSeconds: 120
  # For the download and the loading.
  startupSeconds: 1800
  # The volume for models and compiled kernels, such as {persistentVolumeClaim: {claimName: models}}.
  # Empty: one that lasts as long as the pod.
  modelCache: {}
  # For RDMA. It runs the worker as user 0, with IPC_LOCK.
  lockMemory: false
  # It needs an adapter that serves Prometheus metrics to Kubernetes.
  autoscaling:
    enabled: false
    # Unset, it is 2 or 1 likewise.
    # minReplicas: 2
    maxReplicas: 8

  # The registry and the gateway take all that follows too.

  # Any flag, as its KVRELAY_ variable.
  env: {}
  resources:
    requests: {cpu: "2", memory: 6Gi}
  # The container gets them all, unless resources.claims names some.
  resourceClaims: []
  shmSize: 4Gi
  # It brings the node's /dev/shm, in place of one of shmSize.
  hostIPC: false
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  # An account of yours. Its token for Kubernetes' API is not mounted.
  serviceAccountName: ""
  # These two are merged over the chart's own, which meet the restricted pod security level.
  podSecurityContext: {}
  securityContext: {}
  supplementalGroups: []
  # They take effect only for user 0.
  capabilities: []
  volumes: []
  volumeMounts: []

# Each takes any of the worker's values. For another model, add two more.
pools:
  prefill:
    role: prefill
    autoscaling: {metric: kvrelay_queued_tokens, target: 8192}
  decode:
    role: decode
    autoscaling: {metric: kvrelay_running_requests, target: 32}

# Only the fleet's own pods reach its inner ports. Anyone may reach the gateways.
networkPolicy:
  enabled: true
  metricsNamespace: monitoring
