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
{{- $config := deepCopy .Values.gateway }}
{{- /* A gateway is not ready until a decode worker is. */}}
{{- range include "kvrelay.pools" . | fromJson }}
{{- $_ := set $config "startupSeconds" (max .startupSeconds $config.startupSeconds) }}
{{- end }}
{{- $context := dict "root" . "name" "gateway" "service" "gateway" "apiVersion" "apps/v1" "kind" "Deployment" "config" $config "secrets" (list "KVRELAY_API_KEY") "metricsPort" 8000 "container" (include "kvrelay.gateway" . | fromYaml) }}
{{ include "kvrelay.deployment" $context }}
---
{{- $ports := list (dict "name" "grpc" "port" 8001 "appProtocol" "kubernetes.io/h2c") (dict "name" "http" "port" 8000 "appProtocol" "http") }}
{{ include "kvrelay.service" (merge (dict "ports" $ports "annotations" $config.serviceAnnotations) $context) }}
{{- if $config.autoscaling.enabled }}
---
{{- $target := dict "type" "Utilization" "averageUtilization" $config.autoscaling.cpuPercent }}
{{ include "kvrelay.autoscaler" (set $context "metric" (dict "type" "Resource" "resource" (dict "name" "cpu" "target" $target))) }}
{{- end }}
