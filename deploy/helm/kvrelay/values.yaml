# A value that the chart does not know is refused.

# The images are PREFIX-registry, PREFIX-gateway and PREFIX-worker. `make package` builds them.
image:
  prefix: kvrelay
  # Empty: the chart's appVersion.
  tag: ""
  # Always, IfNotPresent or Never. Empty: Kubernetes' default.
  pullPolicy: ""
  pullSecrets: []

secrets:
  # A Secret of yours, in place of the four values below. Its keys are KVRELAY_CLUSTER_TOKEN,
  # KVRELAY_API_KEY and, if you want it, HF_TOKEN. It also has REDIS_PASSWORD, of letters and digits,
  # or with redis.enabled off KVRELAY_REDIS_URL.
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
  rollout: {maxUnavailable: 0, maxSurge: 1}
  env: {}
  resources:
    requests: {cpu: 250m, memory: 256Mi}

gateway:
  replicas: 2
  rollout: {maxUnavailable: 0, maxSurge: 1}
  drainSeconds: 120
  serviceType: ClusterIP
  serviceAnnotations: {}
  # The Service gets an address of each family that the cluster has.
  ipFamilyPolicy: PreferDualStack
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    # Of the CPU request. A gateway is one process, so keep that request at one core.
    cpuPercent: 60
    behavior: &behavior
      scaleUp: {stabilizationWindowSeconds: 0}
      scaleDown: {stabilizationWindowSeconds: 300}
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
  # How much longer a stopping worker has for streams that no other worker can take.
  finishSeconds: 1800
  # For the download and the loading.
  startupSeconds: 1800
  # The volume for models and compiled kernels, such as {persistentVolumeClaim: {claimName: models}}.
  # Empty: one that lasts as long as the pod.
  modelCache: {}
  # The RDMA resource to ask for, such as rdma/ib, or auto or none. A device turns lockMemory on.
  rdma: none
  # It runs the worker as user 0, with IPC_LOCK.
  lockMemory: false
  # For NVLink between a node's pods. It makes them privileged, with the node's processes and /dev/shm.
  nvlink: false
  # It follows kvrelay_workers_wanted, which needs metrics.scrape=podMonitor and prometheus-adapter.
  autoscaling:
    enabled: false
    # Unset, it is 2 or 1 likewise.
    # minReplicas: 2
    maxReplicas: 8
    behavior: *behavior
    # Unset, these two come from vllmFlags: the first served name, and the data-parallel size.
    # model: chat
    # workersPerReplica: 1
    # With these two, it follows the mean of one of its pods' own metrics instead.
    # metric: kvrelay_queued_tokens
    # target: 8192

  # The registry and the gateway take all that follows too.

  # Any of repository, tag and pullPolicy, in place of those at the top.
  image: {}
  # With no spare device, use {maxUnavailable: 1, maxSurge: 0}.
  rollout: {maxUnavailable: 0, maxSurge: 1}
  # Any flag, as its KVRELAY_ variable. A value is a string, a number or {valueFrom: ...}.
  env: {}
  envFrom: []
  # A worker's may mount its model cache, the volume kvrelay-cache.
  initContainers: []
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
  # Empty: on different nodes, where there is room.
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

# Each takes any of the worker's values. Its vllmFlags and envFrom follow the shared ones, its other
# lists replace them, and maps are merged. For another model, add two more.
pools:
  prefill: {role: prefill}
  decode: {role: decode}

ingress:
  enabled: false
  className: ""
  # Empty: any.
  hosts: []
  paths: [/]
  # A Secret with the hosts' certificate.
  tlsSecret: ""
  # For ingress-nginx. Another controller needs the same: an hour's silence, no buffering, large bodies.
  annotations:
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-body-size: 64m

# For Gateway API.
httpRoute:
  enabled: false
  # Required, such as [{name: public, namespace: gateways}].
  parentRefs: []
  hosts: []
  paths: [/]
  annotations: {}
  # For a whole response, so a stream too. 0s: none.
  timeout: 0s

# An InferencePool whose members are the gateways. The HTTPRoute then leads to it.
inferencePool:
  enabled: false
  # An endpoint picker of yours, such as {name: picker, port: {number: 9002}}.
  endpointPickerRef: {}

metrics:
  # How Prometheus finds the pods: annotations (prometheus.io/scrape), podMonitor or none.
  scrape: annotations
  # For the PodMonitor. The labels are those by which your Prometheus selects it.
  labels: {}
  interval: 15s

# Only the fleet's own pods reach its inner ports. Anyone may reach the gateways.
networkPolicy:
  enabled: true
  metricsNamespace: monitoring
