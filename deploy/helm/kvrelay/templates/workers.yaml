{{- define "kvrelay.worker" }}
args: [{{ .model | quote }}, --role, {{ required "each pool needs a role" .role }}, "--"{{ range .vllmFlags }}, {{ kindIs "string" . | ternary . (toJson .) | quote }}{{ end }}]
ports:
  - {name: grpc, containerPort: 8200}
  - {name: metrics, containerPort: 9100}
startupProbe:
  tcpSocket: {port: grpc}
  periodSeconds: 5
  failureThreshold: {{ div .startupSeconds 5 }}
# It fails while the engine is frozen.
livenessProbe:
  exec: {command: [kvrelay, probe, worker]}
  periodSeconds: 20
  timeoutSeconds: 10
{{- end }}
{{- range $name, $own := .Values.pools }}
{{- $pool := mergeOverwrite (deepCopy $.Values.worker) $own }}
{{- $context := dict "root" $ "name" $name "service" "worker" "config" $pool "secrets" (list "HF_TOKEN") "metricsPort" 9100 "container" (include "kvrelay.worker" $pool | fromYaml) }}
---
{{ include "kvrelay.deployment" $context }}
{{- with $pool.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "kvrelay.metadata" $context | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $.Release.Name }}-{{ $name }}}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ required "autoscaling needs a metric" .metric }}}
        target: {type: AverageValue, averageValue: {{ int .target | quote }}}
  # A worker takes minutes to start, and its cache is lost with it.
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600}
{{- end }}
{{- end }}
{{- end }}
