{{- define "quotad.labels" -}}
app.kubernetes.io/name: quotad
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "quotad.daemonLabels" -}}
{{ include "quotad.labels" . }}
app.kubernetes.io/component: quotad-daemon
{{- end }}

{{- define "quotad.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "quotad.placement" -}}
nodeSelector: {{ toJson .Values.nodeSelector }}
imagePullSecrets:
  {{- range .Values.image.pullSecrets }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}

{{- define "quotad.unprivileged" -}}
securityContext:
  runAsUser: {{ .Values.settings.edge_uid | default 60901 | int64 }}
  runAsGroup: {{ .Values.settings.edge_uid | default 60901 | int64 }}
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The names of the selected namespaces, as a JSON list. */}}
{{- define "quotad.namespaces" -}}
{{- $names := list }}
{{- range .Values.namespaces }}
{{- $names = append $names (kindIs "string" . | ternary (dict "name" .) .).name }}
{{- end }}
{{- if has .Release.Namespace $names }}
{{- fail "namespaces: quotad cannot hold the namespace that it runs in; install it into one of its own" }}
{{- end }}
{{- toJson $names }}
{{- end }}

{{- define "quotad.settings" -}}
{{- $kubernetes := dict "namespaces" .Values.namespaces "cluster_domain" .Values.clusterDomain "release" .Release.Name }}
{{- $kubernetes = merge $kubernetes (dict "cni_conf_dir" .Values.cni.confDir "cni_bin_dir" .Values.cni.binDir) }}
{{- $kubernetes = set $kubernetes "keep_state" .Values.keepState }}
{{- toYaml (merge (dict "kubernetes" $kubernetes "state_dir" .Values.stateDir "start_edge" "false") .Values.settings) }}
{{- end }}

{{- define "quotad.secrets" -}}
- name: secrets
  projected:
    defaultMode: 0444
    sources:
      {{- range .Values.secrets }}
      - secret: {name: {{ quote . }}}
      {{- end }}
{{- end }}
