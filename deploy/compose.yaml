# export KVRELAY_CLUSTER_TOKEN=$(openssl rand -hex 16) KVRELAY_API_KEY=$(openssl rand -hex 16)
# docker compose -f deploy/compose.yaml up --build
name: kvrelay

x-environment: &environment
  KVRELAY_CLUSTER_TOKEN: ${KVRELAY_CLUSTER_TOKEN:?set it to a secret, such as from openssl rand -hex 16}
  KVRELAY_REGISTRY: registry:8100

x-clients: ${KVRELAY_API_KEY:-${KVRELAY_INSECURE:?set KVRELAY_API_KEY, or KVRELAY_INSECURE=1 to let anyone in}}

x-service: &service
  restart: unless-stopped
  # Longer than --drain-seconds.
  stop_grace_period: 45s

x-worker: &worker
  <<: *service
  # A worker lets the streams that no other can take finish, however long --drain-seconds is.
  stop_grace_period: 30m
  build:
    context: ..
    dockerfile: services/worker/Dockerfile
    args: [BASE, EXTRAS, PIP_EXTRA_INDEX_URL]
  environment:
    <<: *environment
    KVRELAY_MODEL: ${KVRELAY_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    KVRELAY_VLLM_FLAGS: ${KVRELAY_VLLM_FLAGS:-}
    KVRELAY_TTFT_SLO_MS:
    KVRELAY_ITL_SLO_MS:
    VLLM_ALLOW_RUNTIME_LORA_UPDATING:
    HF_TOKEN:
    OMP_NUM_THREADS:
  init: true
  shm_size: 4gb
  volumes: [cache:/home/kvrelay/.cache]

services:
  redis:
    image: redis:7-alpine
    restart: unless-stopped
    # It has no port, and so needs no password. Only the registry shares its socket's volume.
    command: [redis-server, --save, "", --port, "0", --unixsocket, /data/redis.sock, --unixsocketperm, "666"]
    network_mode: none
    volumes: [redis:/data]
    healthcheck:
      test: [CMD, redis-cli, -s, /data/redis.sock, ping]
      interval: 2s

  registry:
    <<: *service
    build: {context: .., dockerfile: services/registry/Dockerfile}
    environment:
      <<: *environment
      KVRELAY_REDIS_URL: unix:///data/redis.sock
    volumes: [redis:/data]
    depends_on:
      redis: {condition: service_healthy}

  gateway:
    <<: *service
    build: {context: .., dockerfile: services/gateway/Dockerfile}
    environment:
      <<: *environment
      KVRELAY_API_KEY:
      KVRELAY_INSECURE:
    # An IPv6 address goes in brackets.
    ports: ["${PUBLISH_HOST:-127.0.0.1}:8000:8000", "${PUBLISH_HOST:-127.0.0.1}:8001:8001"]

  prefill:
    <<: *worker
    command: [--role, prefill]

  decode:
    <<: *worker
    command: [--role, decode]

volumes:
  cache:
  redis:
