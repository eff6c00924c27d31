{{- define "kvrelay.workerArguments" }}
args: [{{ .model | quote }}, --role, {{ required "each pool needs a role" .role }}, "--"{{ range .vllmFlags }}, {{ kindIs "string" . | ternary . (toJson .) | quote }}{{ end }}]
{{- end }}

{{- define "kvrelay.worker" }}
{{- include "kvrelay.workerArguments" . }}
ports:
  - {name: grpc, containerPort: 8200}
  - {name: metrics, containerPort: 9100}
startupProbe:
  tcpSocket: {port: grpc}
  periodSeconds: 5
  failureThreshold: {{ div (add .startupSeconds 4) 5 }}
# Both fail while the engine is frozen.
readinessProbe:
  exec: {command: [kvrelay, probe, worker]}
  periodSeconds: 10
  timeoutSeconds: 10
livenessProbe:
  exec: {command: [kvrelay, probe, worker]}
  periodSeconds: 20
  timeoutSeconds: 10
{{- end }}

{{- range $name, $own := .Values.pools }}
{{- $pool := mergeOverwrite (deepCopy $.Values.worker) $own }}
{{- $least := eq (toString $pool.role) "decode" | ternary 2 1 }}
{{- if not (hasKey $pool "replicas") }}
{{- $_ := set $pool "replicas" $least }}
{{- end }}
{{- /* A volume has one source, so two are never merged. */}}
{{- if hasKey $own "modelCache" }}
{{- $_ := set $pool "modelCache" $own.modelCache }}
{{- end }}
{{- $context := dict "root" $ "name" $name "service" "worker" "config" $pool "secrets" (list "HF_TOKEN") "metricsPort" 9100 "container" (include "kvrelay.worker" $pool | fromYaml) }}
---
{{- if gt (int $pool.nodes) 1 }}
{{- $_ := merge $context (dict "apiVersion" "leaderworkerset.x-k8s.io/v1" "kind" "LeaderWorkerSet") }}
{{ include "kvrelay.leaderWorkerSet" $context }}
{{- else if $pool.dataParallelPerNode }}
{{- fail (printf "%s: dataParallelPerNode needs nodes above 1. On one node, put --data-parallel-size in vllmFlags" $name) }}
{{- else }}
{{- $_ := merge $context (dict "apiVersion" "apps/v1" "kind" "Deployment") }}
{{ include "kvrelay.deployment" $context }}
{{- end }}
{{- with $pool.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "kvrelay.metadata" $context | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: {{ $context.apiVersion }}, kind: {{ $context.kind }}, name: {{ $.Release.Name }}-{{ $name }}}
  minReplicas: {{ .minReplicas | default (min $least .maxReplicas) }}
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
