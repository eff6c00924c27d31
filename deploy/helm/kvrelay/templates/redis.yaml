{{- if .Values.redis.enabled }}
{{- $config := deepCopy .Values.redis }}
{{- /* Kubernetes would wait five minutes for a lost node, and this pod has nothing to lose. */}}
{{- $tolerations := $config.tolerations | default list }}
{{- range list "node.kubernetes.io/not-ready" "node.kubernetes.io/unreachable" }}
{{- if not (contains . (toJson $tolerations)) }}
{{- $tolerations = append $tolerations (dict "key" . "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 10) }}
{{- end }}
{{- end }}
{{- $context := dict "root" . "name" "redis" "config" (set $config "tolerations" $tolerations) "ports" (list (dict "name" "redis" "port" 6379 "appProtocol" "tcp")) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvrelay.metadata" $context | nindent 2 }}
spec:
  replicas: 1
  # Two at once would be two registries.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "kvrelay.labels" $context | nindent 6 }}
  template:
    metadata:
      labels: {{- include "kvrelay.labels" $context | nindent 8 }}
      annotations:
        checksum/secrets: {{ include "kvrelay.secretChecksum" (dict "root" . "keys" (list "REDIS_PASSWORD")) | toJson }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- include "kvrelay.placement" $context | nindent 6 }}
      securityContext: {runAsNonRoot: true, runAsUser: 999, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: redis
          image: {{ .Values.redis.image }}
          # Every user of the node could read a password among the arguments.
          args:
            - sh
            - -c
            - |
              exec redis-server - <<END
              save ""
              requirepass $REDIS_PASSWORD
              END
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "kvrelay.secret" . | toJson }}, key: REDIS_PASSWORD}
          readinessProbe:
            tcpSocket: {port: 6379}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
{{ include "kvrelay.service" $context }}
{{- end }}
