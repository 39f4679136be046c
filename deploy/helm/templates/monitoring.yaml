{{- $labels := merge (include "quotad.labels" . | fromYaml) .Values.metrics.labels }}
{{- if .Values.metrics.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: {{ .Release.Name }}, labels: {{ toJson $labels }}}
spec:
  selector:
    matchLabels: {{ include "quotad.daemonLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {targetLabel: job, replacement: quotad}
        - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
{{- end }}
{{- if .Values.metrics.prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: {{ .Release.Name }}, labels: {{ toJson $labels }}}
spec: {{ .Files.Get "monitoring/rules.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.metrics.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: {{ .Release.Name }}-dashboard, labels: {{ merge (dict "grafana_dashboard" "1") $labels | toJson }}}
data:
  quotad.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
