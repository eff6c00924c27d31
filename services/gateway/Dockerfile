# Build from the repository's root: docker build -f services/gateway/Dockerfile .
FROM python:3.12-slim
RUN --mount=type=bind,target=/src pip install --no-cache-dir /src \
    && useradd --create-home --uid 10001 kvrelay
USER 10001
ENV KVRELAY_HOST=:: KVRELAY_GRPC_PORT=8001
EXPOSE 8000 8001
HEALTHCHECK --interval=10s --timeout=10s CMD ["kvrelay", "probe", "gateway"]
ENTRYPOINT ["kvrelay", "gateway"]
