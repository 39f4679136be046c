{{- if not .Values.policyConfigMap }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-policy
  labels: {{ include "quotad.labels" . | nindent 4 }}
data:
  policy.yaml: {{ toJson .Values.policy }}
---
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-settings
  labels: {{ include "quotad.labels" . | nindent 4 }}
data:
  settings.yaml: {{ include "quotad.settings" . | toJson }}
