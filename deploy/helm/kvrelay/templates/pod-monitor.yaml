{{/* The `pool` label, for each pool that follows kvrelay_workers_wanted. A model's name cannot be in a selector. */}}
{{- define "kvrelay.poolLabels" }}
{{- $followers := dict }}
{{- range $name, $pool := include "kvrelay.pools" . | fromJson }}
{{- if and $pool.autoscaling.enabled (not $pool.autoscaling.metric) }}
{{- $model := include "kvrelay.servedName" $pool }}
{{- $series := printf "kvrelay_workers_wanted;%s;%s" $pool.role $model }}
{{- with get $followers $series }}
{{- fail (printf "the pools %s and %s would each start all the %s workers that %s wants; autoscale only one" . $name $pool.role $model) }}
{{- end }}
{{- $_ := set $followers $series $name }}
- action: replace
  sourceLabels: [__name__, role, model]
  regex: {{ regexQuoteMeta $series | toJson }}
  targetLabel: pool
  replacement: {{ toJson $name }}
{{- end }}
{{- end }}
{{- end }}

{{- $poolLabels := include "kvrelay.poolLabels" . | fromYamlArray }}
{{- with .Values.metrics }}
{{- if eq .scrape "podMonitor" }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "kvrelay.metadata" (dict "root" $ "name" "fleet" "labels" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "kvrelay.fleetLabels" $ | nindent 6 }}
  podMetricsEndpoints:
    # The gateways.
    - port: http
      interval: {{ .interval }}
      relabelings: &targetLabels
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_container_name], targetLabel: job, replacement: kvrelay-$1}
        - {action: replace, targetLabel: release, replacement: {{ toJson $.Release.Name }}}
      metricRelabelings: {{ toJson $poolLabels }}
    # The registries and the workers.
    - port: metrics
      interval: {{ .interval }}
      relabelings: *targetLabels
      # A worker counts only its part of a request. Under another name, no sum counts that twice.
      metricRelabelings: &workerNames
        - {action: replace, sourceLabels: [__name__], regex: "vllm:(.*)", targetLabel: __name__, replacement: "vllm_worker:$1"}
    {{- range untilStep 1 (include "kvrelay.mostFrontEnds" $ | int) 1 }}
    - {port: metrics-{{ . }}, interval: {{ $.Values.metrics.interval }}, relabelings: *targetLabels, metricRelabelings: *workerNames}
    {{- end }}
{{- end }}
{{- end }}
