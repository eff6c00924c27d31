{{- define "kvrelay.secret" -}}
{{ .Values.secrets.existing | default .Release.Name }}
{{- end }}

{{/* Each of the rest takes a dict of `root`, the chart's context, and `name`, a component's. */}}

{{- define "kvrelay.labels" -}}
app.kubernetes.io/name: kvrelay
app.kubernetes.io/instance: {{ .root.Release.Name }}
app.kubernetes.io/component: {{ .name }}
{{- end }}

{{- define "kvrelay.metadata" -}}
name: {{ .root.Release.Name }}-{{ .name }}
labels: {{- include "kvrelay.labels" . | nindent 2 }}
{{- end }}

{{/* Takes what kvrelay.pod takes. */}}
{{- define "kvrelay.deployment" -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvrelay.metadata" . | nindent 2 }}
spec:
  {{- include "kvrelay.replicas" (merge (dict "apiVersion" "apps/v1" "kind" "Deployment") .) | nindent 2 }}
  {{- with .config.startupSeconds }}
  # A new pod may wait for an old one's device, and then for its image.
  progressDeadlineSeconds: {{ add . ($.config.drainSeconds | default 0) 600 }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "kvrelay.labels" . | nindent 6 }}
  template: {{- include "kvrelay.pod" . | nindent 4 }}
---
{{ include "kvrelay.budget" . }}
{{- end }}

{{/*
Also takes `config`, `apiVersion` and `kind`. A count that Helm once set and then leaves out goes back
to 1, so under an autoscaler this repeats the live one. It stops where a server-side apply shows that
the count is no longer Helm's, since to name it then could conflict with the autoscaler.
*/}}
{{- define "kvrelay.replicas" -}}
{{- if not (dig "autoscaling" "enabled" false .config) -}}
replicas: {{ .config.replicas }}
{{- else }}
{{- with lookup .apiVersion .kind .root.Release.Namespace (printf "%s-%s" .root.Release.Name .name) }}
{{- $applies := false }}
{{- $owns := false }}
{{- range .metadata.managedFields }}
{{- if eq .operation "Apply" }}
{{- $applies = or $applies (eq .manager "helm") }}
{{- $owns = or $owns (hasKey (dig "fieldsV1" "f:spec" dict .) "f:replicas") }}
{{- end }}
{{- end }}
{{- if or $owns (not $applies) -}}
replicas: {{ .spec.replicas }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "kvrelay.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvrelay.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "kvrelay.labels" . | nindent 6 }}
{{- end }}

{{/* Also takes `ports`, by name, and `type`. */}}
{{- define "kvrelay.service" -}}
apiVersion: v1
kind: Service
metadata: {{- include "kvrelay.metadata" . | nindent 2 }}
spec:
  type: {{ .type | default "ClusterIP" }}
  selector: {{- include "kvrelay.labels" . | nindent 4 }}
  ports:
    {{- range $name, $port := .ports }}
    - {name: {{ $name }}, port: {{ $port }}}
    {{- end }}
{{- end }}
