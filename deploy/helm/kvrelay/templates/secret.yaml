{{/* What the chart's own Secret holds, as YAML. With secrets.existing, that is nothing. */}}
{{- define "kvrelay.secretData" -}}
{{- $hasRedis := .Values.redis.enabled }}
{{- $gateway := .Values.gateway }}
{{- with .Values.secrets }}
{{- if .existing }}
{{- range $key, $value := pick . "clusterToken" "apiKey" "hfToken" "redisUrl" }}
{{- if $value }}
{{- fail (printf "secrets.%s has no effect beside secrets.existing; put it in that Secret" $key) }}
{{- end }}
{{- end }}
{{- else }}
{{- $token := required "set secrets.clusterToken, or secrets.existing" .clusterToken | include "kvrelay.text" }}
{{- range splitList "," $token }}
{{- if lt (len (trim .)) 16 }}
{{- fail "secrets.clusterToken is too short: it needs 16 characters or more" }}
{{- end }}
{{- end }}
{{- if not (or .apiKey $gateway.insecure) }}
{{- fail "set secrets.apiKey, or gateway.insecure=true to let anyone in who reaches the gateways" }}
{{- end }}
{{- if and $hasRedis .redisUrl }}
{{- fail "secrets.redisUrl has no effect beside the chart's own Redis; set redis.enabled=false" }}
{{- end -}}
KVRELAY_CLUSTER_TOKEN: {{ toJson $token }}
{{- if $hasRedis }}
REDIS_PASSWORD: {{ printf "redis %s" $token | sha256sum | toJson }}
{{- else }}
KVRELAY_REDIS_URL: {{ required "set secrets.redisUrl, or redis.enabled" .redisUrl | toJson }}
{{- end }}
{{- with .apiKey }}
KVRELAY_API_KEY: {{ include "kvrelay.text" . | toJson }}
{{- end }}
{{- with .hfToken }}
HF_TOKEN: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{/* It changes with the Secret's `keys` and no others, so only the pods that read one restart. */}}
{{- define "kvrelay.secretChecksum" -}}
{{- $data := include "kvrelay.secretData" .root | fromYaml }}
{{- $read := list }}
{{- range .keys }}
{{- $read = append $read (get $data .) }}
{{- end }}
{{- toJson $read | sha256sum }}
{{- end }}

{{- with include "kvrelay.secretData" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ toJson $.Release.Name }}
# Unlike stringData, this loses a key that is no longer set.
data:
  {{- range $key, $value := fromYaml . }}
  {{ $key }}: {{ b64enc $value | toJson }}
  {{- end }}
{{- end }}
