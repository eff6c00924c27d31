{{/*
A pod's template. It takes `root`, `name`, `service`, `config`, `secrets`, `container` (its own part,
as a dict), and `metricsPort` if it has one.
*/}}
{{- define "kvrelay.pod" -}}
{{- $values := .root.Values }}
{{- $config := .config }}
{{- $security := include "kvrelay.security" . | fromYaml }}
{{- $storage := include "kvrelay.storage" . | fromYaml }}
{{- $annotations := dict "checksum/secrets" (toJson $values.secrets | sha256sum) }}
{{- with .metricsPort }}
{{- $_ := merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString .)) }}
{{- end }}
{{- $resources := deepCopy ($config.resources | default dict) }}
{{- /* A container gets only those of its pod's claims that it names. */}}
{{- if not $resources.claims }}
{{- range $config.resourceClaims }}
{{- $_ := set $resources "claims" (append ($resources.claims | default list) (pick . "name")) }}
{{- end }}
{{- end -}}
metadata:
  labels: {{- include "kvrelay.labels" . | nindent 4 }}
    {{- range $name, $value := $config.podLabels }}
    {{ quote $name }}: {{ quote $value }}
    {{- end }}
  annotations: {{ mergeOverwrite $annotations ($config.podAnnotations | default dict) | toJson }}
spec:
  automountServiceAccountToken: false
  # They would set variables such as KVRELAY_PORT.
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add ($config.drainSeconds | default 0) 30 }}
  {{- include "kvrelay.placement" . | nindent 2 }}
  securityContext: {{ toJson $security.pod }}
  containers:
    - name: {{ .service }}
      image: {{ $values.image.prefix }}-{{ .service }}:{{ $values.image.tag | default .root.Chart.AppVersion }}
      {{- toYaml .container | nindent 6 }}
      resources: {{ toJson $resources }}
      securityContext: {{ toJson $security.container }}
      env:
        {{- $env := dict "KVRELAY_REGISTRY" (printf "%s-registry:8100" .root.Release.Name) "KVRELAY_LOG_FORMAT" "json" }}
        {{- if $config.drainSeconds }}
        {{- $_ := set $env "KVRELAY_DRAIN_SECONDS" $config.drainSeconds }}
        {{- end }}
        {{- if $config.insecure }}
        {{- $_ := set $env "KVRELAY_INSECURE" "1" }}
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
            secretKeyRef: {name: {{ $secret }}, key: {{ . }}, optional: {{ or (eq . "HF_TOKEN") (and (eq . "KVRELAY_API_KEY") (not (empty $config.insecure))) }}}
        {{- end }}
        {{- if eq .service "worker" }}
        - {name: KVRELAY_WORKER_ID, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: KVRELAY_ADVERTISE_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        {{- if and (gt (int $config.nodes) 1) (not (hasKey $env "VLLM_HOST_IP")) }}
        - {name: VLLM_HOST_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
        {{- end }}
        {{- end }}
      volumeMounts: {{ toJson $storage.mounts }}
  volumes: {{ toJson $storage.volumes }}
{{- end }}

{{/* The values that go into a pod's spec as they are. */}}
{{- define "kvrelay.placement" -}}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "serviceAccountName" "hostIPC" "resourceClaims" }}
{{- with get $.config $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* The security contexts of the `pod` and of its `container`. */}}
{{- define "kvrelay.security" -}}
{{- $config := .config }}
{{- /* By default each new pod would touch every file of a shared cache, which another may be loading. */}}
{{- $pod := dict "runAsNonRoot" true "fsGroup" 10001 "fsGroupChangePolicy" "OnRootMismatch" "supplementalGroups" ($config.supplementalGroups | default list) "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- $container := dict "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) }}
{{- $added := $config.capabilities | default list }}
{{- $ownPod := $config.podSecurityContext | default dict }}
{{- $own := $config.securityContext | default dict }}
{{- if $config.lockMemory }}
{{- if or $ownPod.runAsUser $own.runAsUser $ownPod.runAsNonRoot $own.runAsNonRoot }}
{{- fail (printf "%s: lockMemory needs user 0, since Kubernetes gives no other user IPC_LOCK. For another user, turn lockMemory off and raise the nodes' limit on locked memory" .name) }}
{{- end }}
{{- /* Without DAC_OVERRIDE, user 0 writes to its home as one of the image's group. */}}
{{- $_ := merge $pod (dict "runAsUser" 0 "runAsGroup" 10001) }}
{{- $added = append $added "IPC_LOCK" }}
{{- end }}
{{- $pod = mergeOverwrite $pod (deepCopy $ownPod) }}
{{- $container = mergeOverwrite $container (deepCopy $own) }}
{{- $_ := set $container.capabilities "add" (concat $added ($container.capabilities.add | default list) | uniq) }}
{{- /* Kubernetes refuses a pod whose settings contradict these two defaults. */}}
{{- if and (eq (dig "runAsUser" (dig "runAsUser" 10001 $pod) $container | int) 0) (not $ownPod.runAsNonRoot) }}
{{- $_ := set $pod "runAsNonRoot" false }}
{{- end }}
{{- if and $own.privileged (not (hasKey $own "allowPrivilegeEscalation")) }}
{{- $_ := unset $container "allowPrivilegeEscalation" }}
{{- end -}}
pod: {{ toJson $pod }}
container: {{ toJson $container }}
{{- end }}

{{/* A pod's `volumes`, and its container's `mounts`. */}}
{{- define "kvrelay.storage" -}}
{{- $config := .config }}
{{- $mounts := $config.volumeMounts | default list }}
{{- $volumes := $config.volumes | default list }}
{{- if and $config.shmSize (not $config.hostIPC) }}
{{- $mounts = append $mounts (dict "name" "shm" "mountPath" "/dev/shm") }}
{{- $volumes = append $volumes (dict "name" "shm" "emptyDir" (dict "medium" "Memory" "sizeLimit" $config.shmSize)) }}
{{- end }}
{{- with .root.Values.secrets.clusterTls }}
{{- $mounts = append $mounts (dict "name" "tls" "mountPath" "/tls" "readOnly" true) }}
{{- $volumes = append $volumes (dict "name" "tls" "secret" (dict "secretName" .)) }}
{{- end }}
{{- $cache := "/home/kvrelay/.cache" }}
{{- $isMounted := false }}
{{- range $mounts }}
{{- $isMounted = or $isMounted (has (clean .mountPath) (list $cache (dir $cache))) }}
{{- end }}
{{- if and $isMounted $config.modelCache }}
{{- fail (printf "%s: modelCache and volumeMounts both provide %s; keep one" .name $cache) }}
{{- else if and (eq .service "worker") (not $isMounted) }}
{{- $mounts = append $mounts (dict "name" "kvrelay-cache" "mountPath" $cache) }}
{{- $volumes = append $volumes (set (deepCopy ($config.modelCache | default (dict "emptyDir" dict))) "name" "kvrelay-cache") }}
{{- end -}}
mounts: {{ toJson $mounts }}
volumes: {{ toJson $volumes }}
{{- end }}
