# docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
# It needs the NVIDIA Container Toolkit, and a GPU for each worker.

x-gpu: &gpu
  build:
    args:
      BASE: ${BASE:-vllm/vllm-openai:v0.36.0}
      EXTRAS: ${EXTRAS-nixl}
  # NIXL reaches a peer's GPU over NVLink only if it sees that GPU, its process and its /dev/shm.
  deploy:
    resources:
      reservations:
        devices: [{driver: nvidia, capabilities: [gpu], count: all}]
  pid: host
  ipc: host
  # For RDMA. Unlike `devices`, these also work on a machine that has none.
  volumes: ["/dev/infiniband:/dev/infiniband"]
  device_cgroup_rules: ["c 231:* rw"]
  # Unlike IPC_LOCK, a limit holds for any user.
  ulimits: {memlock: -1}

services:
  prefill:
    <<: *gpu
    environment: {CUDA_VISIBLE_DEVICES: "${PREFILL_GPU:-0}"}

  decode:
    <<: *gpu
    environment: {CUDA_VISIBLE_DEVICES: "${DECODE_GPU:-1}"}
