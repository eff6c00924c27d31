# You build and push the three images, as PREFIX-registry, PREFIX-gateway and PREFIX-worker.
image:
  prefix: kvrelay
  # Empty: the chart's appVersion.
  tag: ""
  pullSecrets: []

secrets:
  # A Secret of yours, in place of the four values below. Its keys are KVRELAY_CLUSTER_TOKEN and
  # KVRELAY_REDIS_URL, and if you want them KVRELAY_API_KEY and HF_TOKEN. It needs redis.enabled off.
  existing: ""
  # Required. Letters and digits.
  clusterToken: ""
  apiKey: ""
  hfToken: ""
  # Required if redis.enabled is off.
  redisUrl: ""
  # A Secret with tls.crt, tls.key and ca.crt for the name below. It turns on mutual TLS in the fleet.
  clusterTls: ""
  clusterTlsName: kvrelay

# One server that stores nothing. Requests go on while it restarts.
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
  # The memory request is this for the requests that it holds, and 512 MiB for all else.
  env: {KVRELAY_REQUEST_MEMORY_MIB: "2048"}
  resources:
    requests: {cpu: "1", memory: 2560Mi}

# What every pool has, unless it says otherwise.
worker:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  vllmFlags: []
  replicas: 1
  drainSeconds: 120
  # For the download and the loading.
  startupSeconds: 1800
  shmSize: 4Gi
  # Any flag, as its KVRELAY_ variable.
  env: {}
  resources:
    requests: {cpu: "2", memory: 6Gi}
  nodeSelector: {}
  tolerations: []
  supplementalGroups: []
  capabilities: []
  # One that is mounted at /home/kvrelay/.cache keeps downloaded models.
  volumes: []
  volumeMounts: []
  # It needs an adapter that serves Prometheus metrics to Kubernetes.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8

# Each is a Deployment. For another model, add two more.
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
