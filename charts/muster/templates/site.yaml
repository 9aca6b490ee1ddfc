apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "muster.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "muster.labels" . | nindent 4 }}
data:
  site.yaml: |
    {{- include "muster.site" . | nindent 4 }}
