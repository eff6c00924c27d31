{{/* Every pool by its name, as JSON: the `worker` values with the pool's own over them. */}}
{{- define "kvrelay.pools" -}}
{{- $shared := .Values.worker }}
{{- if not (hasKey $shared "finishSeconds") }}
{{- fail "--reuse-values keeps an earlier chart's defaults; use --reset-then-reuse-values" }}
{{- end }}
{{- $pools := dict }}
{{- range $name, $own := .Values.pools }}
{{- $pool := mergeOverwrite (deepCopy $shared) (deepCopy $own) }}
{{- /* In these two lists a later entry wins, so the pool's go last. */}}
{{- range $key := list "vllmFlags" "envFrom" }}
{{- $_ := set $pool $key (concat (get $shared $key | default list) (get $own $key | default list)) }}
{{- end }}
{{- /* A variable or a volume has one source, so two are never merged. */}}
{{- range $variable, $value := $own.env }}
{{- $_ := set $pool.env $variable $value }}
{{- end }}
{{- if hasKey $own "modelCache" }}
{{- $_ := set $pool "modelCache" $own.modelCache }}
{{- end }}
{{- $least := eq (required (printf "%s: each pool needs a role" $name) $pool.role) "decode" | ternary 2 1 }}
{{- $_ := set $pool "replicas" (dig "replicas" $least $pool) }}
{{- $_ := merge $pool.autoscaling (dict "minReplicas" (min $least $pool.autoscaling.maxReplicas)) }}
{{- $flags := list }}
{{- range $pool.vllmFlags }}
{{- $flags = append $flags (include "kvrelay.text" .) }}
{{- end }}
{{- $_ := set $pools $name (set $pool "vllmFlags" $flags) }}
{{- end }}
{{- toJson $pools }}
{{- end }}

{{/* The first value of the last of `flags` whose name matches the pattern `names`, or nothing. */}}
{{- define "kvrelay.flag" -}}
{{- $found := "" }}
{{- $isNext := false }}
{{- range .flags }}
{{- $parts := splitn "=" 2 . }}
{{- $matches := regexMatch (printf "^--?(%s)$" $.names) (replace "_" "-" $parts._0) }}
{{- if $isNext }}
{{- $found = . }}
{{- else if $matches }}
{{- $found = $parts._1 | default "" }}
{{- end }}
{{- $isNext = and $matches (not $parts._1) }}
{{- end }}
{{- $found }}
{{- end }}

{{/* The name that a pool's model has in the metrics. */}}
{{- define "kvrelay.servedName" -}}
{{ .autoscaling.model | default (include "kvrelay.flag" (dict "flags" .vllmFlags "names" "served-model-name")) | default .model }}
{{- end }}

{{/* How many workers one replica of a pool holds: one for each data-parallel engine. */}}
{{- define "kvrelay.workersPerReplica" -}}
{{- $engines := include "kvrelay.flag" (dict "flags" .vllmFlags "names" "data-parallel-size|dp") }}
{{- .autoscaling.workersPerReplica | default (mul .nodes .dataParallelPerNode) | default $engines | default 1 }}
{{- end }}

{{/* How many front ends one pod of a pool has. Front end n serves its metrics at port 9100 + n. */}}
{{- define "kvrelay.frontEnds" -}}
{{- $isShared := eq (include "kvrelay.flag" (dict "flags" .vllmFlags "names" "api-server-count|asc")) "1" }}
{{- $isShared | ternary 1 (.dataParallelPerNode | default (include "kvrelay.workersPerReplica" .)) }}
{{- end }}

{{- define "kvrelay.mostFrontEnds" -}}
{{- $most := 1 }}
{{- range include "kvrelay.pools" . | fromJson }}
{{- $most = max $most (include "kvrelay.frontEnds" .) }}
{{- end }}
{{- $most }}
{{- end }}
