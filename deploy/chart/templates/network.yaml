{{- if .Values.networkPolicy.enabled }}
{{- $name := include "tensorwire.name" . }}
{{- $grpc := include "tensorwire.grpcPort" . }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-server
  labels: {{- include "tensorwire.serverLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tensorwire.serverLabels" . | nindent 6 }}
  policyTypes: [Ingress, Egress]  # a replica opens no connection, except to its peers
  ingress:
    - ports: [{port: {{ .Values.port }}}{{ with $grpc }}, {port: {{ . }}}{{ end }}]
      from:
        - podSelector:
            matchLabels: {{- include "tensorwire.proxyLabels" . | nindent 14 }}
        {{- range .Values.networkPolicy.scrapers }}
        - {{ toJson . }}
        {{- end }}
    {{- if .Values.groups.enabled }}
    - ports: [{protocol: TCP}]  # any port, since the system chooses Gloo's
      from:
        - podSelector:
            matchLabels: {{- include "tensorwire.serverLabels" . | nindent 14 }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - ports: [{protocol: TCP}]
      to:
        - podSelector:
            matchLabels: {{- include "tensorwire.serverLabels" . | nindent 14 }}
    {{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "tensorwire.proxyLabels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "tensorwire.proxyLabels" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 8080}{{ if $grpc }}, {port: 8081}{{ end }}]
      {{- with .Values.networkPolicy.clients }}
      from: {{ toJson . }}
      {{- end }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - ports: [{port: {{ .Values.port }}}{{ with $grpc }}, {port: {{ . }}}{{ end }}]
      to:
        - podSelector:
            matchLabels: {{- include "tensorwire.serverLabels" . | nindent 14 }}
{{- end }}
