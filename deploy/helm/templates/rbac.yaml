{{- $name := .Release.Name }}
{{- $daemon := list (dict "kind" "ServiceAccount" "name" $name "namespace" .Release.Namespace) | toJson }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{ include "quotad.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccountAnnotations }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: {{ $name }}}
rules:
  # One watch for each node. RBAC cannot narrow it to that node.
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  # To tell gVisor and Kata from runc.
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $name }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: {{ $daemon }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}}
rules:
  # To list its node as guarded.
  - {apiGroups: [quotad.internal], resources: [rosters], verbs: [create, patch]}
  # To tell an uninstall from an upgrade.
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ $name }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: {{ $daemon }}
{{- range include "quotad.namespaces" . | fromJsonArray }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}, namespace: {{ quote . }}}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get]}
  # To show a trip, and to mark a terminated pod as failed. It cannot change or delete a pod.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}, namespace: {{ quote . }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: {{ $daemon }}
{{- end }}
