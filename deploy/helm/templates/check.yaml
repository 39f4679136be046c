# The image that is about to run checks the policy and the settings, before either reaches a node.
apiVersion: v1
kind: Pod
metadata:
  name: {{ .Release.Name }}-check
  labels: {{ include "quotad.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
    {{- if not .Values.policyConfigMap }}
    policy: {{ toJson .Values.policy }}
    {{- end }}
    settings: {{ include "quotad.settings" . | toJson }}
spec:
  {{- include "quotad.placement" . | nindent 2 }}
  restartPolicy: Never
  automountServiceAccountToken: false
  enableServiceLinks: false
  containers:
    - name: check
      {{- include "quotad.image" . | nindent 6 }}
      command: [quotad, serve, --check, --policy, /etc/quotad/check/policy.yaml]
      env:
        - {name: QUOTAD_SETTINGS_FILE, value: /etc/quotad/check/settings.yaml}
      terminationMessagePolicy: FallbackToLogsOnError
      {{- include "quotad.unprivileged" . | nindent 6 }}
      volumeMounts:
        - {name: check, mountPath: /etc/quotad/check}
        - {name: secrets, mountPath: /etc/quotad/secrets}
  volumes:
    {{- include "quotad.secrets" . | nindent 4 }}
    - name: check
      projected:
        sources:
          - downwardAPI: {items: [{path: settings.yaml, fieldRef: {fieldPath: "metadata.annotations['settings']"}}]}
          {{- if .Values.policyConfigMap }}
          - configMap: {name: {{ .Values.policyConfigMap }}}
          {{- else }}
          - downwardAPI: {items: [{path: policy.yaml, fieldRef: {fieldPath: "metadata.annotations['policy']"}}]}
          {{- end }}
