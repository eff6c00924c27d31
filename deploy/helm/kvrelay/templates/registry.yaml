{{- define "kvrelay.registry" }}
ports:
  - {name: grpc, containerPort: 8100}
  - {name: metrics, containerPort: 9100}
readinessProbe:
  exec: {command: [kvrelay, probe, registry]}
  timeoutSeconds: 10
# A restart would not mend its Redis.
livenessProbe:
  tcpSocket: {port: grpc}
  initialDelaySeconds: 10
{{- end }}
{{- $container := include "kvrelay.registry" . | fromYaml }}
{{ include "kvrelay.deployment" (dict "root" . "name" "registry" "service" "registry" "config" .Values.registry "secrets" (list "KVRELAY_REDIS_URL") "metricsPort" 9100 "container" $container) }}
---
{{ include "kvrelay.service" (dict "root" . "name" "registry" "ports" (dict "grpc" 8100)) }}
