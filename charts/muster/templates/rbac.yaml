{{- if .Values.rbac.create }}
{{- $name := include "muster.name" . }}
{{- range .Values.watchNamespaces | default (list "") }}
{{- include "muster.grant" (dict "root" $ "name" $name "namespace" . "rules" (include "muster.jobRules" $)) }}
{{- end }}
{{- if or (not .Values.watchNamespaces) .Values.rbac.clusterReads }}
{{- include "muster.grant" (dict "root" . "name" (print $name "-cluster-reads") "rules" (include "muster.clusterReadRules" .)) }}
{{- end }}
{{- include "muster.grant" (dict "root" . "name" (print $name "-lease") "namespace" .Release.Namespace "rules" (include "muster.leaseRules" .)) }}
{{- end }}
