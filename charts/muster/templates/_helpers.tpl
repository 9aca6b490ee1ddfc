{{- define "muster.name" -}}
{{- ternary .Release.Name (printf "%s-muster" .Release.Name) (contains "muster" .Release.Name) -}}
{{- end }}

{{- define "muster.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (include "muster.name" .) -}}
{{- end }}

{{- define "muster.selector" -}}
app.kubernetes.io/name: muster
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "muster.labels" -}}
{{ include "muster.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{- define "muster.image" -}}
{{- with .Values.image -}}
{{- .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end -}}
{{- end -}}
{{- end }}

{{/* The operator's --site file. */}}
{{- define "muster.site" -}}
agent:
  image: {{ .Values.agent.image | default (include "muster.image" .) | quote }}
  pullPolicy: {{ .Values.agent.pullPolicy | default .Values.image.pullPolicy }}
  pullSecrets: {{ toJson .Values.agent.pullSecrets }}
gang: {{ quote .Values.gang }}
accelerators: {{ toJson .Values.accelerators }}
departureTaints: {{ toJson .Values.departureTaints }}
{{- end }}

{{/* A role and its binding to the operator. Takes root, name, rules, and a namespace unless it is cluster-wide. */}}
{{- define "muster.grant" -}}
{{- $kind := ternary "ClusterRole" "Role" (empty .namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
{{ include "muster.grantMetadata" . }}
rules:
  {{- .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
{{ include "muster.grantMetadata" . }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ .name }}
subjects:
  - kind: ServiceAccount
    name: {{ include "muster.serviceAccount" .root }}
    namespace: {{ quote .root.Release.Namespace }}
{{- end }}

{{- define "muster.grantMetadata" -}}
metadata:
  name: {{ .name }}
  {{- with .namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "muster.labels" .root | nindent 4 }}
{{- end }}
