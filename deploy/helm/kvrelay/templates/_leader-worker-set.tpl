{{/*
A pool whose replicas are groups of pods. It takes what kvrelay.pod and kvrelay.replicas take.
LeaderWorkerSet's controller gives each pod LWS_LEADER_ADDRESS and LWS_WORKER_INDEX, 0 for the leader.
*/}}
{{- define "kvrelay.leaderWorkerSet" -}}
{{- $nodes := int .config.nodes }}
{{- $local := int .config.dataParallelPerNode }}
{{- $taken := "nnodes|n|node-rank|r|master-addr|headless" }}
{{- if $local }}
{{- $taken = print $taken "|data-parallel-(size|size-local|rank|start-rank|address|hybrid-lb)|dp[lnrah]?" }}
{{- end }}
{{- range .config.vllmFlags }}
{{- if regexMatch (printf "^--?(%s)(=|$)" $taken) (replace "_" "-" .) }}
{{- fail (printf "%s: the chart sets %s for a pool with several nodes; take it out of vllmFlags" $.name .) }}
{{- end }}
{{- end -}}
apiVersion: {{ .apiVersion }}
kind: {{ .kind }}
metadata: {{- include "kvrelay.metadata" . | nindent 2 }}
spec:
  {{- include "kvrelay.replicas" . | nindent 2 }}
  # The leader is not ready until its followers have joined it.
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ toJson .config.rollout }}
  leaderWorkerTemplate:
    size: {{ $nodes }}
    # No rank can join an engine that is running.
    restartPolicy: RecreateGroupOnPodRestart
    {{- $container := deepCopy .container }}
    {{- $pod := set (omit . "container") "container" $container }}
    {{- if $local }}
    {{- $flags := list "--data-parallel-size" (mul $nodes $local | toString) "--data-parallel-size-local" (toString $local) "--data-parallel-address" "$(LWS_LEADER_ADDRESS)" "--data-parallel-hybrid-lb" }}
    {{- $_ := set $container "args" (concat $container.args $flags) }}
    {{- /* Kubernetes cannot multiply, so a shell does. It gets $$ as $. */}}
    {{- $_ := set $pod "shellFlags" (printf "--data-parallel-start-rank $$((LWS_WORKER_INDEX * %d))" $local) }}
    workerTemplate: {{- include "kvrelay.pod" $pod | nindent 6 }}
    {{- else }}
    {{- $flags := list "--nnodes" (toString $nodes) "--node-rank" "$(LWS_WORKER_INDEX)" "--master-addr" "$(LWS_LEADER_ADDRESS)" }}
    {{- $_ := set $container "args" (concat $container.args $flags) }}
    leaderTemplate: {{- include "kvrelay.pod" $pod | nindent 6 }}
    {{- /* A follower serves only its ranks' blocks, so there is nothing to probe or scrape. */}}
    {{- $follower := set (omit $pod "metricsPort") "container" (dict "args" (append $container.args "--headless")) }}
    workerTemplate: {{- include "kvrelay.pod" $follower | nindent 6 }}
    {{- end }}
---
{{ include "kvrelay.budget" . }}
{{- end }}
