{{- define "kvrelay.worker" }}
{{- $live := "{command: [kvrelay, probe, worker, --live]}" }}
{{- $args := list .model "--role" .role }}
{{- /* The chart reads the served name and the number of engines from vllmFlags alone. */}}
{{- if not .env.KVRELAY_VLLM_FLAGS }}
{{- $args = concat $args (list "--") .vllmFlags }}
{{- else if or .vllmFlags (gt (int .nodes) 1) }}
{{- fail "KVRELAY_VLLM_FLAGS cannot stand beside vllmFlags, or on several nodes; move its flags to vllmFlags" }}
{{- end }}
args: {{ toJson $args }}
ports:
  - {name: grpc, containerPort: 8200}
  - {name: metrics, containerPort: 9100}
  {{- range untilStep 1 (include "kvrelay.frontEnds" . | int) 1 }}
  - {name: metrics-{{ . }}, containerPort: {{ add 9100 . }}}
  {{- end }}
# It passes once the worker has joined the fleet, and until it drains.
readinessProbe:
  exec: {command: [kvrelay, probe, worker]}
  periodSeconds: 10
  timeoutSeconds: 10
# These two pass during a drain. A worker that fails them has no stream that could finish.
startupProbe:
  exec: {{ $live }}
  periodSeconds: 10
  timeoutSeconds: 10
  failureThreshold: {{ div (add .startupSeconds 9) 10 }}
  terminationGracePeriodSeconds: 30
livenessProbe:
  exec: {{ $live }}
  periodSeconds: 20
  timeoutSeconds: 10
  terminationGracePeriodSeconds: 30
{{- end }}

{{/* The metric that a pool's autoscaler follows. It takes what kvrelay.pod takes. */}}
{{- define "kvrelay.poolMetric" -}}
{{- $scaling := .config.autoscaling }}
{{- $scrape := .root.Values.metrics.scrape }}
{{- if or $scaling.metric $scaling.target }}
{{- if not (and $scaling.metric $scaling.target) }}
{{- fail (printf "%s: give autoscaling both a metric and a target, or neither to follow kvrelay_workers_wanted" .name) }}
{{- else if and (eq $scrape "podMonitor") (hasPrefix "vllm:" $scaling.metric) }}
{{- fail (printf "%s: the PodMonitor renames a worker's series, so set autoscaling.metric to %s" .name (replace "vllm:" "vllm_worker:" $scaling.metric)) }}
{{- end -}}
type: Pods
pods:
  metric: {name: {{ toJson $scaling.metric }}}
  target: {type: AverageValue, averageValue: {{ include "kvrelay.text" $scaling.target | toJson }}}
{{- else }}
{{- $hasUnseenFlags := or .config.env.KVRELAY_VLLM_FLAGS (include "kvrelay.flag" (dict "flags" .config.vllmFlags "names" "config")) }}
{{- if eq $scrape "annotations" }}
{{- fail (printf "%s: autoscaling needs the labels that metrics.scrape=podMonitor adds to kvrelay_workers_wanted. Set that, or `none` if you add them yourself, or give autoscaling a metric and a target" .name) }}
{{- else if and $hasUnseenFlags (not (and $scaling.model $scaling.workersPerReplica)) }}
{{- fail (printf "%s: the chart cannot read --config or KVRELAY_VLLM_FLAGS, so set autoscaling.model and autoscaling.workersPerReplica" .name) }}
{{- end -}}
type: External
external:
  metric:
    name: kvrelay_workers_wanted
    selector:
      matchLabels: {{ dict "release" .root.Release.Name "pool" .name | toJson }}
  target: {type: AverageValue, averageValue: {{ include "kvrelay.workersPerReplica" .config | toJson }}}
{{- end }}
{{- end }}

{{- range $name, $pool := include "kvrelay.pools" . | fromJson }}
{{- $context := dict "root" $ "name" $name "service" "worker" "config" $pool "secrets" (list "HF_TOKEN") "container" (include "kvrelay.worker" $pool | fromYaml) }}
{{- /* Annotations cannot rename a worker's `vllm:` series, so a sum would count its requests again. */}}
{{- if and $pool.autoscaling.enabled $pool.autoscaling.metric }}
{{- $_ := set $context "metricsPort" 9100 }}
{{- end }}
{{- with (include "kvrelay.rdma" $context | fromYaml).limits }}
{{- $_ := mergeOverwrite $pool (dict "lockMemory" true "resources" (dict "limits" .)) }}
{{- end }}
{{- if $pool.nvlink }}
{{- /* CUDA IPC needs the peer's GPU, its process and its /dev/shm. */}}
{{- $_ := mergeOverwrite $pool (dict "hostPID" true "hostIPC" true "securityContext" (dict "privileged" true)) }}
{{- end }}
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
{{- if $pool.autoscaling.enabled }}
---
{{ include "kvrelay.autoscaler" (set $context "metric" (include "kvrelay.poolMetric" $context | fromYaml)) }}
{{- end }}
{{- end }}
