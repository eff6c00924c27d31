{{/*
A pod's template. It takes `root`, `name`, `service`, `config`, `secrets` (the Secret's keys that it reads
besides the token) and `container` (its own part, as a dict). It may take `metricsPort`, `env` and `shellFlags`.
*/}}
{{- define "kvrelay.pod" -}}
{{- $config := .config }}
{{- $security := include "kvrelay.security" . | fromYaml }}
{{- $storage := include "kvrelay.storage" . | fromYaml }}
{{- $secrets := prepend .secrets "KVRELAY_CLUSTER_TOKEN" }}
{{- $annotations := dict "checksum/secrets" (include "kvrelay.secretChecksum" (dict "root" .root "keys" $secrets)) }}
{{- if and .metricsPort (eq .root.Values.metrics.scrape "annotations") }}
{{- $_ := merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" (toString .metricsPort)) }}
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
  terminationGracePeriodSeconds: {{ include "kvrelay.graceSeconds" $config }}
  {{- include "kvrelay.placement" . | nindent 2 }}
  {{- if not $config.topologySpreadConstraints }}
  topologySpreadConstraints: {{- include "kvrelay.spread" . | nindent 4 }}
  {{- end }}
  securityContext: {{ toJson $security.pod }}
  {{- with $config.initContainers }}
  initContainers:
    {{- range . }}
    - {{ set (deepCopy .) "securityContext" (.securityContext | default (include "kvrelay.restricted" $ | fromYaml)) | toJson }}
    {{- end }}
  {{- end }}
  containers:
    - name: {{ .service }}
      {{- include "kvrelay.image" . | nindent 6 }}
      {{- if or .shellFlags $config.nvlink }}
      command: [sh, -c, {{ include "kvrelay.workerScript" . | toJson }}, sh]
      {{- end }}
      {{- range $key, $value := .container }}
      {{ $key }}: {{ toJson $value }}
      {{- end }}
      resources: {{ toJson $resources }}
      securityContext: {{ toJson $security.container }}
      {{- with $config.envFrom }}
      envFrom: {{ toJson . }}
      {{- end }}
      env: {{- include "kvrelay.env" (set (omit . "secrets") "secrets" $secrets) | nindent 8 }}
      volumeMounts: {{ toJson $storage.mounts }}
  volumes: {{ toJson $storage.volumes }}
{{- end }}

{{/* How long a pod with these values has to stop. */}}
{{- define "kvrelay.graceSeconds" -}}
{{ add (dig "env" "KVRELAY_DRAIN_SECONDS" .drainSeconds . | float64) .finishSeconds 30 }}
{{- end }}

{{- define "kvrelay.image" -}}
{{- $own := .config.image | default dict }}
{{- $shared := .root.Values.image }}
{{- $tag := $own.tag | default $shared.tag | default .root.Chart.AppVersion }}
{{- /* A large whole number is a date or a build. Any other may have been typed as 1.0 or 1.10. */}}
{{- if and (kindIs "float64" $tag) (not (regexMatch "^[0-9]{4,}$" (toJson $tag))) }}
{{- fail (printf "%s: Helm read the image's tag as the number %v; put it in quotes" .name $tag) }}
{{- end }}
{{- $repository := $own.repository | default (printf "%s-%s" $shared.prefix .service) -}}
image: {{ printf "%s:%s" $repository (include "kvrelay.text" $tag) | toJson }}
{{- with $own.pullPolicy | default $shared.pullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
{{- end }}

{{/* Starts a worker that needs a shell. */}}
{{- define "kvrelay.workerScript" -}}
{{- if .config.nvlink -}}
# This pod sees every GPU of its node, so keep it to those that the device plugin gave it.
case "$NVIDIA_VISIBLE_DEVICES" in
  GPU-*) export CUDA_VISIBLE_DEVICES="$NVIDIA_VISIBLE_DEVICES" ;;
  *) echo "nvlink needs a device plugin that puts the GPUs' UUIDs in NVIDIA_VISIBLE_DEVICES" >&2; exit 1 ;;
esac
{{ end -}}
exec kvrelay worker "$@" {{ .shellFlags | default "" }}
{{- end }}

{{/* A container's variables: the chart's, with the user's over them. */}}
{{- define "kvrelay.env" -}}
{{- $config := .config }}
{{- $tls := .root.Values.secrets }}
{{- $env := merge (dict "KVRELAY_REGISTRY" (printf "%s-registry:8100" .root.Release.Name) "KVRELAY_LOG_FORMAT" "json") (.env | default dict) }}
{{- if hasKey $config "drainSeconds" }}
{{- $_ := set $env "KVRELAY_DRAIN_SECONDS" $config.drainSeconds }}
{{- end }}
{{- if $config.insecure }}
{{- $_ := set $env "KVRELAY_INSECURE" "1" }}
{{- end }}
{{- if $tls.clusterTls }}
{{- $_ := merge $env (dict "KVRELAY_CLUSTER_MTLS" "1" "KVRELAY_CLUSTER_TLS_NAME" $tls.clusterTlsName "KVRELAY_CLUSTER_TLS_CA" "/tls/ca.crt" "KVRELAY_CLUSTER_TLS_CERT" "/tls/tls.crt" "KVRELAY_CLUSTER_TLS_KEY" "/tls/tls.key") }}
{{- end }}
{{- range .secrets }}
{{- $isOptional := or (eq . "HF_TOKEN") (and (eq . "KVRELAY_API_KEY") (not (empty $config.insecure))) }}
{{- $key := dict "name" (include "kvrelay.secret" $.root) "key" . "optional" $isOptional }}
{{- $_ := set $env . (dict "valueFrom" (dict "secretKeyRef" $key)) }}
{{- end }}
{{- if eq .service "worker" }}
{{- $fields := dict "KVRELAY_WORKER_ID" "metadata.name" "KVRELAY_ADVERTISE_HOST" "status.podIP" }}
{{- if gt (int $config.nodes) 1 }}
{{- $_ := set $fields "VLLM_HOST_IP" "status.podIP" }}
{{- end }}
{{- range $name, $path := $fields }}
{{- $_ := set $env $name (dict "valueFrom" (dict "fieldRef" (dict "fieldPath" $path))) }}
{{- end }}
{{- end }}
{{- range $name, $value := $config.env }}
{{- $_ := set $env $name $value }}
{{- end }}
{{- /* Those with a source go first, since $(NAME) finds only an earlier variable. */}}
{{- $sourced := list }}
{{- $plain := list }}
{{- range $name, $value := $env }}
{{- if kindIs "map" $value }}
{{- $sourced = append $sourced (dict "name" $name "valueFrom" $value.valueFrom) }}
{{- else if not (kindIs "invalid" $value) }}
{{- $plain = append $plain (dict "name" $name "value" (include "kvrelay.text" $value)) }}
{{- end }}
{{- end }}
{{- range concat $sourced $plain }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Puts a component's pods on different nodes, where there is room. */}}
{{- define "kvrelay.spread" -}}
- topologyKey: kubernetes.io/hostname
  maxSkew: 1
  whenUnsatisfiable: ScheduleAnyway
  labelSelector:
    matchLabels: {{- include "kvrelay.labels" . | nindent 6 }}
  {{- if semverCompare ">=1.27.0-0" .root.Capabilities.KubeVersion.Version }}
  # Otherwise the pods that a rollout is about to remove count too.
  matchLabelKeys: [pod-template-hash]
  {{- end }}
{{- end }}

{{/* The values that go into a pod's spec as they are. */}}
{{- define "kvrelay.placement" -}}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "serviceAccountName" "hostIPC" "hostPID" "resourceClaims" }}
{{- with get $.config $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* What the restricted pod security level asks of a container. */}}
{{- define "kvrelay.restricted" -}}
{allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
{{- end }}

{{/* Not empty if these values name another user than 0, or forbid that one. */}}
{{- define "kvrelay.mustNotBeRoot" -}}
{{- range list .podSecurityContext .securityContext | compact }}
{{- if or .runAsUser .runAsNonRoot }}yes{{ end }}
{{- end }}
{{- end }}

{{/* The security contexts of the `pod` and of its `container`. */}}
{{- define "kvrelay.security" -}}
{{- $config := .config }}
{{- /* By default each new pod would touch every file of a shared cache, which another may be loading. */}}
{{- $pod := dict "runAsNonRoot" true "fsGroup" 10001 "fsGroupChangePolicy" "OnRootMismatch" "supplementalGroups" ($config.supplementalGroups | default list) "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- $container := include "kvrelay.restricted" . | fromYaml }}
{{- $added := $config.capabilities | default list }}
{{- $ownPod := $config.podSecurityContext | default dict }}
{{- $own := $config.securityContext | default dict }}
{{- if $config.lockMemory }}
{{- if include "kvrelay.mustNotBeRoot" $config }}
{{- fail (printf "%s: locking memory needs user 0, since Kubernetes gives no other user IPC_LOCK. For another user, turn lockMemory and rdma off, and raise the nodes' limit on locked memory" .name) }}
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
