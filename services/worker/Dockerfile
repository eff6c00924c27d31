# Build from the repository's root: docker build -f services/worker/Dockerfile .
# For CUDA or Ascend, BASE is an image that has vLLM; docs/deployment.md names them.
ARG BASE=python:3.12-slim
FROM ${BASE}
# Such as nixl, or ascend.
ARG EXTRAS=
# On a CPU, PyTorch's index of CPU builds makes the image several gigabytes smaller.
ARG PIP_EXTRA_INDEX_URL=
USER root
# vLLM compiles a few kernels as it runs.
RUN command -v g++ || (apt-get update \
    && apt-get install -y --no-install-recommends g++ libnuma1 \
    && rm -rf /var/lib/apt/lists/*)
# The home is its group's too, for a worker that runs as another user.
RUN --mount=type=bind,target=/src export PIP_NO_CACHE_DIR=1 \
    && python3 /src/scripts/install_on_base.py /src "$EXTRAS" \
    && kvrelay install-engine \
    && groupadd --gid 10001 kvrelay \
    && useradd --create-home --uid 10001 --gid 10001 kvrelay \
    && install -d -o kvrelay -g kvrelay -m 775 /home/kvrelay /home/kvrelay/.cache
USER 10001
ENV HOME=/home/kvrelay KVRELAY_HOST=:: KVRELAY_METRICS_PORT=9100
ENV KVRELAY_GRPC_PORT=8200 KVRELAY_REQUEST_PORT=8250 KVRELAY_OWNER_PORT=8300 KVRELAY_DATA_PORT=8400
EXPOSE 8200 8250 8300 8400 9100
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m CMD ["kvrelay", "probe", "worker"]
ENTRYPOINT ["kvrelay", "worker"]
