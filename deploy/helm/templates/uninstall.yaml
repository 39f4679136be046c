{{- $name := printf "%s-uninstall" .Release.Name }}
{{- $hook := dict "helm.sh/hook" "pre-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
# Marks the DaemonSet and deletes it, so that each daemon cleans its node as it stops.
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $name }}, annotations: {{ toJson $hook }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}, annotations: {{ toJson $hook }}}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ .Release.Name }}], verbs: [get, patch, delete]}
  - {apiGroups: [quotad.internal], resources: [rosters], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}, annotations: {{ toJson $hook }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}]
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1" "helm.sh/hook-output-log-policy" "hook-succeeded,hook-failed") $hook | toJson }}
spec:
  {{- include "quotad.placement" . | nindent 2 }}
  restartPolicy: Never
  serviceAccountName: {{ $name }}
  containers:
    - name: uninstall
      {{- include "quotad.image" . | nindent 6 }}
      command: [/opt/quotad/bin/python, -m, quotad.kubernetes.release, {{ quote .Release.Name }}]
      {{- include "quotad.unprivileged" . | nindent 6 }}
