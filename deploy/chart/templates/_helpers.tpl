{{/* A pod's name is this, a dash and a number, and begins its sessions' ids: so it may hold no dot. */}}
{{- define "tensorwire.name" -}}
{{- $name := contains "tensorwire" .Release.Name | ternary .Release.Name (print .Release.Name "-tensorwire") -}}
{{- $name | replace "." "-" | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "tensorwire.labels" -}}
app.kubernetes.io/name: tensorwire
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "tensorwire.serverLabels" -}}
{{ include "tensorwire.labels" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "tensorwire.proxyLabels" -}}
{{ include "tensorwire.labels" . }}
app.kubernetes.io/component: proxy
{{- end }}

{{- define "tensorwire.secret" -}}
{{ .Values.auth.existingSecret | default (include "tensorwire.name" .) }}
{{- end }}

{{/* Empty for the CPU. */}}
{{- define "tensorwire.gpuResource" -}}
{{- $plugins := dict "nvidia" "nvidia.com/gpu" "amd" "amd.com/gpu" "intel" "gpu.intel.com/i915" -}}
{{ .Values.gpu.resource | default (get $plugins .Values.vendor) }}
{{- end }}

{{/* Empty without models. */}}
{{- define "tensorwire.grpcPort" -}}
{{ if .Values.models.volume }}{{ .Values.models.grpcPort | default 8471 }}{{ end }}
{{- end }}

{{- define "tensorwire.restricted" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
runAsNonRoot: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* What the server and its check of the GPU have in common. */}}
{{- define "tensorwire.container" -}}
{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- with include "tensorwire.gpuResource" . }}{{ $_ := merge $resources (dict "limits" (dict . 1)) }}{{ end -}}
image: {{ .Values.image.repository }}:{{ .Values.image.tag | default (print .Chart.AppVersion "-" .Values.vendor) }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{ toJson $resources }}
securityContext: {{- include "tensorwire.restricted" . | nindent 2 }}
terminationMessagePolicy: FallbackToLogsOnError
volumeMounts:
  - {name: data, mountPath: /var/lib/tensorwire}
  - {name: tmp, mountPath: /tmp}
  {{- if .Values.auth.tokenFileKey }}
  - {name: tokens, mountPath: /etc/tensorwire, readOnly: true}
  {{- end }}
  {{- if .Values.models.volume }}
  - {name: models, mountPath: /models, readOnly: true}
  {{- end }}
{{- end }}

{{/* The server's settings, as variables. */}}
{{- define "tensorwire.settings" -}}
{{- $own := dict "port" .Values.port "drain_seconds" .Values.shutdown.drainSeconds -}}
{{- range $name, $value := dict "port" "port" "drain_seconds" "shutdown.drainSeconds" "token" "auth.token"
      "token_file" "auth.tokenFileKey" "tls_cert" "ingress.tlsSecret" "tls_key" "ingress.tlsSecret"
      "grpc_port" "models.grpcPort" -}}
  {{- if hasKey $.Values.settings $name }}{{ fail (printf "settings.%s: set %s instead" $name $value) }}{{ end -}}
{{- end -}}
{{- with .Values.auth.tokenFileKey }}{{ $_ := set $own "token_file" (print "/etc/tensorwire/" .) }}{{ end -}}
{{- if .Values.models.volume }}{{ $_ := set $own "models" "/models" }}{{ end -}}
{{- with include "tensorwire.grpcPort" . }}{{ $_ := set $own "grpc_port" . }}{{ end -}}
{{- if .Values.groups.enabled -}}
  {{- /* The headless Service has an address for each replica, however many there are. */ -}}
  {{- $replicas := printf "%s-replicas.%s.svc.%s" (include "tensorwire.name" .) .Release.Namespace .Values.proxy.clusterDomain -}}
  {{- $_ := set $own "peer" (printf "%s:%d" $replicas (int .Values.port)) -}}
{{- end -}}
{{- range $name, $value := merge (deepCopy (.Values.settings | default dict)) $own }}
{{- if not (kindIs "invalid" $value) }}
- name: TENSORWIRE_{{ upper $name }}
  {{- /* `quote` alone would write 1000000 as 1e+06. */}}
  value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
{{- end }}
{{- end }}
{{- end }}
