# With a worker image that was built on vLLM's CUDA image.
worker:
  shmSize: 16Gi
  resources:
    requests: {cpu: "8", memory: 32Gi}
    limits: {nvidia.com/gpu: 1}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  # For RDMA, turn this on, and ask for your cluster's RDMA resource above.
  lockMemory: false
