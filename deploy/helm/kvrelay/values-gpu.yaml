# With a worker image that was built on vLLM's CUDA image.
worker:
  shmSize: 16Gi
  resources:
    requests: {cpu: "8", memory: 32Gi}
    limits: {nvidia.com/gpu: 1}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # It lists the cluster's nodes. If you may not, or use `helm template`, name the resource or set none.
  rdma: auto
