{{- if .Values.onCall }}
{{- $name := printf "%s-on-call" .Release.Name }}
{{- range append (include "quotad.namespaces" . | fromJsonArray) .Release.Namespace }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $name }}, namespace: {{ quote . }}}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list]}
  {{- if eq . $.Release.Namespace }}
  - {apiGroups: [""], resources: [pods/exec], verbs: [create, get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $name }}, namespace: {{ quote . }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: {{ toJson $.Values.onCall }}
---
{{- end }}
# A shell in the enforcer is root on the node, and RBAC cannot tell one command from another.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ $name }}}
spec:
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CONNECT], resources: [pods/exec]}
  matchConditions:
    - name: could-not-become-root-anyway
      expression: "!authorizer.group('').resource('pods').namespace(request.namespace).check('create').allowed()"
  validations:
    - expression: >-
        size(object.command) > 3 && object.command[0] == 'env'
        && object.command[1] == 'QUOTAD_ON_BEHALF_OF=' + request.userInfo.username && object.command[2] == 'quotad'
        && object.command[3] in
        ['status', 'explain', 'events', 'pause', 'resume', 'terminate', 'close', 'override', 'withdraw', 'drill',
        'spend', 'proposals', 'approve', 'deny', 'settle']
      message: only `kubectl quotad` may run here
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ $name }}}
spec: {policyName: {{ $name }}, validationActions: [Deny]}
{{- end }}
