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

{{/* Also takes `service`, `config`, `secrets`, `metricsPort`, and `container`, its own part as a dict. */}}
{{- define "kvrelay.deployment" -}}
{{- $values := .root.Values }}
{{- $config := .config }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvrelay.metadata" . | nindent 2 }}
spec:
  {{- if not (dig "autoscaling" "enabled" false $config) }}
  replicas: {{ $config.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "kvrelay.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvrelay.labels" . | nindent 8 }}
      annotations:
        checksum/secrets: {{ toJson $values.secrets | sha256sum }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ .metricsPort | quote }}
    spec:
      automountServiceAccountToken: false
      # They would set variables such as KVRELAY_PORT.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add ($config.drainSeconds | default 0) 30 }}
      imagePullSecrets: {{ toJson $values.image.pullSecrets }}
      nodeSelector: {{ toJson ($config.nodeSelector | default dict) }}
      tolerations: {{ toJson ($config.tolerations | default list) }}
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        supplementalGroups: {{ toJson ($config.supplementalGroups | default list) }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: {{ .service }}
          image: {{ $values.image.prefix }}-{{ .service }}:{{ $values.image.tag | default .root.Chart.AppVersion }}
          {{- toYaml .container | nindent 10 }}
          resources: {{ toJson $config.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: {{ toJson ($config.capabilities | default list) }}}
          env:
            {{- $env := dict "KVRELAY_REGISTRY" (printf "%s-registry:8100" .root.Release.Name) "KVRELAY_LOG_FORMAT" "json" }}
            {{- if $config.drainSeconds }}
            {{- $_ := set $env "KVRELAY_DRAIN_SECONDS" $config.drainSeconds }}
            {{- end }}
            {{- if $values.secrets.clusterTls }}
            {{- $_ := merge $env (dict "KVRELAY_CLUSTER_MTLS" "1" "KVRELAY_CLUSTER_TLS_NAME" $values.secrets.clusterTlsName "KVRELAY_CLUSTER_TLS_CA" "/tls/ca.crt" "KVRELAY_CLUSTER_TLS_CERT" "/tls/tls.crt" "KVRELAY_CLUSTER_TLS_KEY" "/tls/tls.key") }}
            {{- end }}
            {{- range $name, $value := mergeOverwrite $env $config.env }}
            - {name: {{ $name }}, value: {{ toJson $value | trimAll "\"" | printf "\"%s\"" }}}
            {{- end }}
            {{- $secret := include "kvrelay.secret" .root }}
            {{- range prepend .secrets "KVRELAY_CLUSTER_TOKEN" }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef: {name: {{ $secret }}, key: {{ . }}, optional: {{ has . (list "KVRELAY_API_KEY" "HF_TOKEN") }}}
            {{- end }}
            {{- if eq .service "worker" }}
            - {name: KVRELAY_WORKER_ID, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: KVRELAY_ADVERTISE_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- end }}
          {{- $mounts := $config.volumeMounts | default list }}
          {{- $volumes := $config.volumes | default list }}
          {{- if $config.shmSize }}
          {{- $mounts = append $mounts (dict "name" "shm" "mountPath" "/dev/shm") }}
          {{- $volumes = append $volumes (dict "name" "shm" "emptyDir" (dict "medium" "Memory" "sizeLimit" $config.shmSize)) }}
          {{- end }}
          {{- if $values.secrets.clusterTls }}
          {{- $mounts = append $mounts (dict "name" "tls" "mountPath" "/tls" "readOnly" true) }}
          {{- $volumes = append $volumes (dict "name" "tls" "secret" (dict "secretName" $values.secrets.clusterTls)) }}
          {{- end }}
          volumeMounts: {{ toJson $mounts }}
      volumes: {{ toJson $volumes }}
---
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
