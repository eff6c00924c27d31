{{- $gateway := dict "root" . "name" "gateway" }}
{{- $name := printf "%s-gateway" .Release.Name }}

{{- with .Values.ingress }}
{{- if .enabled }}
{{- $paths := list }}
{{- range .paths }}
{{- $paths = append $paths (dict "path" . "pathType" "Prefix" "backend" (dict "service" (dict "name" $name "port" (dict "name" "http")))) }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "kvrelay.metadata" (merge (pick . "annotations") $gateway) | nindent 2 }}
spec:
  {{- with .className }}
  ingressClassName: {{ toJson . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls: [{secretName: {{ toJson .tlsSecret }}, hosts: {{ toJson .hosts }}}]
  {{- end }}
  rules:
    {{- range .hosts | default (list "") }}
    - http: {paths: {{ toJson $paths }}}
      {{- with . }}
      host: {{ toJson . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}

{{- with .Values.httpRoute }}
{{- if .enabled }}
{{- if not .parentRefs }}
{{- fail "set httpRoute.parentRefs to the Gateway that takes the route, such as [{name: public}]" }}
{{- end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "kvrelay.metadata" (merge (pick . "annotations") $gateway) | nindent 2 }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  {{- with .hosts }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        {{- range .paths }}
        - path: {type: PathPrefix, value: {{ toJson . }}}
        {{- end }}
      timeouts: {request: {{ toJson .timeout }}}
      backendRefs:
        {{- if $.Values.inferencePool.enabled }}
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ $name }}}
        {{- else }}
        - {name: {{ $name }}, port: 8000}
        {{- end }}
{{- end }}
{{- end }}

{{- with .Values.inferencePool }}
{{- if .enabled }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {{- include "kvrelay.metadata" $gateway | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "kvrelay.labels" $gateway | nindent 6 }}
  targetPorts: [{number: 8000}]
  {{- with .endpointPickerRef }}
  endpointPickerRef: {{ toJson . }}
  {{- end }}
{{- end }}
{{- end }}
