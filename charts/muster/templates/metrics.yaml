apiVersion: v1
kind: Service
metadata:
  name: {{ include "muster.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "muster.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "muster.selector" . | nindent 4 }}
  ports:
    - name: metrics
      port: {{ .Values.metrics.port }}
      targetPort: metrics
{{- if .Values.metrics.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "muster.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "muster.labels" . | nindent 4 }}
    {{- with .Values.metrics.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "muster.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.metrics.serviceMonitor.interval }}
{{- end }}
