{{- define "kvrelay.gateway" }}
ports:
  - {name: http, containerPort: 8000}
  - {name: grpc, containerPort: 8001}
readinessProbe:
  httpGet: {path: /ready, port: http}
  periodSeconds: 5
livenessProbe:
  httpGet: {path: /health, port: http}
  initialDelaySeconds: 10
  timeoutSeconds: 10
# Time for the Service to stop sending it requests.
lifecycle:
  preStop:
    exec: {command: [sleep, "10"]}
{{- end }}
{{- $container := include "kvrelay.gateway" . | fromYaml }}
{{ include "kvrelay.deployment" (dict "root" . "name" "gateway" "service" "gateway" "config" .Values.gateway "secrets" (list "KVRELAY_API_KEY") "metricsPort" 8000 "container" $container) }}
---
{{ include "kvrelay.service" (dict "root" . "name" "gateway" "type" .Values.gateway.serviceType "ports" (dict "http" 8000 "grpc" 8001)) }}
