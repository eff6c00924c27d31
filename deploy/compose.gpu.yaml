# docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
# It needs the NVIDIA Container Toolkit, and a GPU for each worker.

x-gpu: &gpu
  build:
    args:
      BASE: ${BASE:-vllm/vllm-openai:v0.35.0}
      EXTRAS: ${EXTRAS-nixl}
  shm_size: 16gb
  # For RDMA. Unlike IPC_LOCK, a limit holds for any user.
  ulimits: {memlock: -1}

services:
  prefill:
    <<: *gpu
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["${PREFILL_GPU:-0}"]}]

  decode:
    <<: *gpu
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, capabilities: [gpu], device_ids: ["${DECODE_GPU:-1}"]}]
