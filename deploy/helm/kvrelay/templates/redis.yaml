{{- if .Values.redis.enabled }}
{{- $context := dict "root" . "name" "redis" "config" .Values.redis "ports" (dict "redis" 6379) }}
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
        checksum/token: {{ printf "pod %v" .Values.secrets.clusterToken | sha256sum }}
    spec:
      automountServiceAccountToken: false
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
                secretKeyRef: {name: {{ .Release.Name }}, key: REDIS_PASSWORD}
          readinessProbe:
            tcpSocket: {port: 6379}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
{{ include "kvrelay.service" $context }}
{{- end }}
