{{- $name := include "tensorwire.name" . }}
{{- $files := dict "nginx.conf" (tpl (.Files.Get "files/nginx.conf") .) "start-proxy.sh" (.Files.Get "files/start-proxy.sh") }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "tensorwire.proxyLabels" . | nindent 4 }}
data: {{- toYaml $files | nindent 2 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "tensorwire.proxyLabels" . | nindent 4 }}
spec:
  replicas: {{ .Values.proxy.replicas }}
  selector:
    matchLabels: {{- include "tensorwire.proxyLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "tensorwire.proxyLabels" . | nindent 8 }}
      annotations:
        checksum/config: {{ toJson $files | sha256sum | quote }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.shutdown.leaveSeconds .Values.shutdown.drainSeconds }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.proxy.nodeSelector }}
      tolerations: {{ toJson .Values.proxy.tolerations }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "tensorwire.proxyLabels" . | nindent 14 }}
      securityContext: {runAsUser: 101, runAsGroup: 101}
      containers:
        - name: nginx
          image: {{ .Values.proxy.image }}
          command: [sh, /etc/proxy/start-proxy.sh, /etc/resolv.conf]
          workingDir: /tmp
          resources: {{ toJson .Values.proxy.resources }}
          securityContext: {{- include "tensorwire.restricted" . | nindent 12 }}
          ports:
            - {name: http, containerPort: 8080}
            {{- with include "tensorwire.grpcPort" . }}
            - {name: grpc, containerPort: 8081}
            {{- end }}
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
          lifecycle:
            preStop:  # then the image's stop signal, SIGQUIT, lets requests finish
              exec: {command: [sleep, {{ quote .Values.shutdown.leaveSeconds }}]}
          volumeMounts:
            - {name: config, mountPath: /etc/proxy, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: {{ $name }}-proxy}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "tensorwire.proxyLabels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "tensorwire.proxyLabels" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.port }}, targetPort: http}
    {{- with include "tensorwire.grpcPort" . }}
    - {name: grpc, port: {{ . }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    {{- end }}
