{{- if .Values.ingress.enabled }}
{{- $name := include "tensorwire.name" . }}
{{- $ingress := .Values.ingress }}
{{- $hosts := dict "http" (required "an Ingress needs ingress.host" $ingress.host) }}
{{- with $ingress.grpcHost }}
{{- if not (and $.Values.models.volume $ingress.tlsSecret) }}
{{- fail "ingress.grpcHost needs models.volume and ingress.tlsSecret" }}
{{- end }}
{{- $_ := set $hosts "grpc" . }}
{{- end }}
{{- range $port, $host := $hosts }}
{{- $isGrpc := eq $port "grpc" }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}{{ if $isGrpc }}-grpc{{ end }}
  labels: {{- include "tensorwire.labels" $ | nindent 4 }}
  annotations: {{ merge (dict) (and $isGrpc $ingress.grpcAnnotations | default dict) ($ingress.annotations | default dict) | toJson }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ . }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {hosts: [{{ quote $host }}], secretName: {{ . }}}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $name }}, port: {name: {{ $port }}}}
{{- end }}
{{- end }}
