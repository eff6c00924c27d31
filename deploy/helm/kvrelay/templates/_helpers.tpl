{{- define "kvrelay.secret" -}}
{{ .Values.secrets.existing | default .Release.Name }}
{{- end }}

{{- define "kvrelay.fleetLabels" -}}
app.kubernetes.io/name: kvrelay
app.kubernetes.io/instance: {{ toJson .Release.Name }}
{{- end }}

{{/* A value as text. Helm reads numbers as floats, and would write 2000000 as 2e+06. */}}
{{- define "kvrelay.text" -}}
{{- if kindIs "string" . }}
{{- . }}
{{- else if and (kindIs "float64" .) (or (ge . 9007199254740992.0) (le . -9007199254740992.0)) }}
{{- fail "a number of 16 digits or more loses some of them in Helm; put it in quotes" }}
{{- else }}
{{- toRawJson . }}
{{- end }}
{{- end }}

{{/* Each of the rest takes a dict of `root`, the chart's context, and `name`, a component's. */}}

{{- define "kvrelay.labels" -}}
{{ include "kvrelay.fleetLabels" .root }}
app.kubernetes.io/component: {{ toJson .name }}
{{- end }}

{{/* Also takes any further `labels`, and `annotations`. */}}
{{- define "kvrelay.metadata" -}}
name: {{ .root.Release.Name }}-{{ .name }}
labels: {{- include "kvrelay.labels" . | nindent 2 }}
  {{- range $name, $value := .labels }}
  {{ toJson $name }}: {{ toJson $value }}
  {{- end }}
{{- with .annotations }}
annotations: {{ toJson . }}
{{- end }}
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
  progressDeadlineSeconds: {{ add . (include "kvrelay.graceSeconds" $.config) 600 }}
  {{- end }}
  strategy:
    rollingUpdate: {{ toJson .config.rollout }}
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

{{/* Also takes `config`, the `apiVersion` and `kind` of what it scales, and its `metric`. */}}
{{- define "kvrelay.autoscaler" -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "kvrelay.metadata" . | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: {{ .apiVersion }}, kind: {{ .kind }}, name: {{ .root.Release.Name }}-{{ .name }}}
  minReplicas: {{ .config.autoscaling.minReplicas }}
  maxReplicas: {{ .config.autoscaling.maxReplicas }}
  metrics: [{{ toJson .metric }}]
  behavior: {{ toJson .config.autoscaling.behavior }}
{{- end }}

{{/* Also takes `config` and `ports`. */}}
{{- define "kvrelay.service" -}}
apiVersion: v1
kind: Service
metadata: {{- include "kvrelay.metadata" . | nindent 2 }}
spec:
  type: {{ .config.serviceType | default "ClusterIP" }}
  {{- with .config.ipFamilyPolicy }}
  ipFamilyPolicy: {{ . }}
  {{- end }}
  selector: {{- include "kvrelay.labels" . | nindent 4 }}
  ports: {{ toJson .ports }}
{{- end }}
