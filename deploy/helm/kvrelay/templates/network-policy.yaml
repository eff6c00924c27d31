{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvrelay.metadata" (dict "root" . "name" "fleet") | nindent 2 }}
spec:
  podSelector:
    matchLabels: &fleet {{- include "kvrelay.fleetLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    # Any port, since NIXL picks its own.
    - from: [{podSelector: {matchLabels: *fleet}}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ toJson .Values.networkPolicy.metricsNamespace }}}
      ports: [{port: 9100, endPort: {{ include "kvrelay.mostFrontEnds" . | add 9099 }}}]
---
{{- $gateway := dict "root" . "name" "gateway" }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvrelay.metadata" $gateway | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "kvrelay.labels" $gateway | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}, {port: 8001}]
{{- end }}
