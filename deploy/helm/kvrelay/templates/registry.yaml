{{- define "kvrelay.registry" }}
ports:
  - {name: grpc, containerPort: 8100}
  - {name: metrics, containerPort: 9100}
# Neither asks about Redis. Without it, a registry still tells gateways of the workers.
readinessProbe: &live
  exec: {command: [kvrelay, probe, registry, --live]}
  timeoutSeconds: 10
livenessProbe:
  <<: *live
  initialDelaySeconds: 30
  periodSeconds: 20
{{- end }}
{{- $context := dict "root" . "name" "registry" "service" "registry" "config" .Values.registry "secrets" (list "KVRELAY_REDIS_URL") "metricsPort" 9100 "container" (include "kvrelay.registry" . | fromYaml) }}
{{- if .Values.redis.enabled }}
{{- $_ := set $context "secrets" (list "REDIS_PASSWORD") }}
{{- $_ := set $context "env" (dict "KVRELAY_REDIS_URL" (printf "redis://:$(REDIS_PASSWORD)@%s-redis:6379/0" .Release.Name)) }}
{{- end }}
{{ include "kvrelay.deployment" $context }}
---
{{- /* Its gRPC is inside the fleet's own TLS, so to a proxy it is only TCP. */}}
{{ include "kvrelay.service" (set $context "ports" (list (dict "name" "grpc" "port" 8100 "appProtocol" "tcp"))) }}
