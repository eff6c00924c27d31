{{/*
The RDMA devices that each pod of a pool asks for, as YAML: `limits`, or else `whyNot`. It takes
`root` and `config`.
*/}}
{{- define "kvrelay.rdma" -}}
{{- $config := .config }}
{{- $limits := dig "resources" "limits" dict $config }}
{{- if eq $config.rdma "none" -}}
whyNot: rdma is none
{{- else if ne $config.rdma "auto" -}}
limits: {{ dict $config.rdma (get $limits $config.rdma | default 1) | toJson }}
{{- else if or $config.resourceClaims (regexMatch "(?i)rdma|/roce|/efa" (keys $limits | join " ")) -}}
whyNot: its own resources say which devices it gets
{{- else if include "kvrelay.mustNotBeRoot" $config -}}
whyNot: it may not run as user 0
{{- else if has (dig "metadata" "labels" "pod-security.kubernetes.io/enforce" "" (lookup "v1" "Namespace" "" .root.Release.Namespace)) (list "baseline" "restricted") -}}
whyNot: the namespace's pod security level forbids IPC_LOCK
{{- else }}
{{- /* A device that one of the pool's nodes lacks would keep the pool off that node. */}}
{{- $offers := list }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- $offers = concat $offers (include "kvrelay.rdmaOffer" (dict "node" . "config" $config) | fromYamlArray) }}
{{- end }}
{{- $common := dict }}
{{- range $name, $count := first $offers }}
{{- range $offers }}
{{- $count = min $count (get . $name | default 0) }}
{{- end }}
{{- if and $count (not $common) }}
{{- $common = dict $name $count }}
{{- end }}
{{- end }}
{{- if $common -}}
limits: {{ toJson $common }}
{{- else -}}
whyNot: its nodes do not all offer a device for each pod that fits on them
{{- end }}
{{- end }}
{{- end }}

{{/*
If the pool `config` can run on `node`, a list of one dict: how many devices of each kind a pod can
have there, without leaving a GPU idle for lack of one.
*/}}
{{- define "kvrelay.rdmaOffer" -}}
{{- $allocatable := dig "status" "allocatable" dict .node }}
{{- $gpus := dig "resources" "limits" "nvidia.com/gpu" 0 .config | int }}
{{- $pods := 1 }}
{{- if $gpus }}
{{- $pods = div (get $allocatable "nvidia.com/gpu") $gpus }}
{{- end }}
{{- range $label, $value := .config.nodeSelector }}
{{- if ne (dig "metadata" "labels" $label "" $.node) (toString $value) }}
{{- $pods = 0 }}
{{- end }}
{{- end }}
{{- if $pods }}
{{- $offer := dict }}
{{- range $name, $quantity := $allocatable }}
{{- $share := div (replace "k" "000" $quantity) $pods }}
{{- if eq $name "vpc.amazonaws.com/efa" }}
{{- $_ := set $offer $name $share }}
{{- else if hasPrefix "rdma/" $name }}
{{- /* These are shared: one unit gives a pod all of the devices. */}}
{{- $_ := set $offer $name (min 1 $share) }}
{{- end }}
{{- end }}
{{- list $offer | toJson }}
{{- end }}
{{- end }}
