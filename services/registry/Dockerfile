# Build from the repository's root: docker build -f services/registry/Dockerfile .
FROM python:3.12-slim
RUN --mount=type=bind,target=/src pip install --no-cache-dir /src \
    && useradd --create-home --uid 10001 kvrelay
USER 10001
ENV KVRELAY_LISTEN=[::]:8100 KVRELAY_METRICS_PORT=9100
EXPOSE 8100 9100
HEALTHCHECK --interval=10s --timeout=10s CMD ["kvrelay", "probe", "registry"]
ENTRYPOINT ["kvrelay", "registry"]
