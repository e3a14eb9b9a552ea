{{- $name := include "tensorwire.name" . }}
{{- $gpu := include "tensorwire.gpuResource" . }}
{{- $shutdown := .Values.shutdown }}
{{- $running := lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
# Nothing in the pods depends on their number, so adding one restarts no other.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "tensorwire.serverLabels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- else if $running }}
  replicas: {{ $running.spec.replicas }}  # to drop the field would cut them to one
  {{- end }}
  serviceName: {{ $name }}-replicas
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "tensorwire.serverLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tensorwire.serverLabels" . | nindent 8 }}
      annotations: {{ merge (dict "checksum/token" (sha256sum (toString .Values.auth.token))) .Values.podAnnotations | toJson }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # a Service named tensorwire would set TENSORWIRE_PORT to a URL
      terminationGracePeriodSeconds: {{ add $shutdown.leaveSeconds $shutdown.drainSeconds $shutdown.saveSeconds }}
      {{- with .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations:
        {{- if $gpu }}
        - {key: {{ $gpu }}, operator: Exists, effect: NoSchedule}
        {{- end }}
        {{- range .Values.tolerations }}
        - {{ toJson . }}
        {{- end }}
      securityContext:
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        supplementalGroups: {{ toJson .Values.gpu.groups }}
      {{- if and $gpu .Values.gpu.required }}
      initContainers:
        - name: doctor
          args: [doctor, --require-gpu]
          {{- include "tensorwire.container" . | nindent 10 }}
      {{- end }}
      containers:
        - name: server
          {{- include "tensorwire.container" . | nindent 10 }}
          env:
            {{- if not .Values.auth.tokenFileKey }}
            - name: TENSORWIRE_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ include "tensorwire.secret" . }}, key: token}
            {{- end }}
            {{- include "tensorwire.settings" . | trim | nindent 12 }}
          ports:
            - {name: http, containerPort: {{ .Values.port }}}
            {{- with include "tensorwire.grpcPort" . }}
            - {name: grpc, containerPort: {{ . }}}
            {{- end }}
          startupProbe:  # ten minutes, to load models
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:  # patient, since a kill loses every session
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 10
            failureThreshold: 12
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ quote $shutdown.leaveSeconds }}]}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- if not .Values.persistence.enabled }}
        - {name: data, emptyDir: {}}
        {{- end }}
        {{- if .Values.auth.tokenFileKey }}
        - name: tokens
          secret:
            secretName: {{ required "auth.tokenFileKey needs auth.existingSecret" .Values.auth.existingSecret }}
            defaultMode: 0440
        {{- end }}
        {{- with .Values.models.volume }}
        - {{ merge (dict "name" "models") . | toJson }}
        {{- end }}
  {{- if .Values.persistence.enabled }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.persistence.storageClass }}
        storageClassName: {{ . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.persistence.size }}}
  {{- end }}
---
# Gives each replica a name, ready or not: one that is about to stop still serves its sessions.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-replicas
  labels: {{- include "tensorwire.serverLabels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "tensorwire.serverLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.port }}}
---
# The replicas that take new work. Headless, so that the proxy balances requests and not connections.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-ready
  labels: {{- include "tensorwire.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "tensorwire.serverLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.port }}}
