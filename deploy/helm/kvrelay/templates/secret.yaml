{{- with .Values.secrets }}
{{- if and .existing $.Values.redis.enabled }}
{{- fail "with secrets.existing, turn redis.enabled off and put KVRELAY_REDIS_URL in that Secret" }}
{{- end }}
{{- if not .existing }}
{{- $token := required "set secrets.clusterToken, or secrets.existing" .clusterToken | toString }}
{{- range splitList "," $token }}
{{- if lt (len (trim .)) 16 }}
{{- fail "secrets.clusterToken is too short: it needs 16 characters or more" }}
{{- end }}
{{- end }}
{{- if not (or .apiKey $.Values.gateway.insecure) }}
{{- fail "set secrets.apiKey, or gateway.insecure=true to let anyone in who reaches the gateways" }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $.Release.Name }}
stringData:
  KVRELAY_CLUSTER_TOKEN: {{ quote $token }}
  {{- if $.Values.redis.enabled }}
  {{- $password := printf "redis %s" $token | sha256sum }}
  REDIS_PASSWORD: {{ quote $password }}
  KVRELAY_REDIS_URL: redis://:{{ $password }}@{{ $.Release.Name }}-redis:6379/0
  {{- else }}
  KVRELAY_REDIS_URL: {{ required "set secrets.redisUrl, or redis.enabled" .redisUrl | quote }}
  {{- end }}
  {{- with .apiKey }}
  KVRELAY_API_KEY: {{ quote . }}
  {{- end }}
  {{- with .hfToken }}
  HF_TOKEN: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
