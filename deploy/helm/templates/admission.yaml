# Each daemon lists its node in a Roster once no selected pod can start there unheld. It is no ConfigMap because,
# after a reinstall, the API server would not see one change until it was restarted.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: rosters.quotad.internal}
spec:
  group: quotad.internal
  scope: Namespaced
  names: {kind: Roster, plural: rosters}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            nodes: {type: object, additionalProperties: {type: integer}, description: When each last said so.}
{{- if .Values.admission.enabled }}
---
{{- $selected := dict "key" "kubernetes.io/metadata.name" "operator" "In" }}
{{- $selected = set $selected "values" (include "quotad.namespaces" . | fromJsonArray) }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ .Release.Name }}-pods}
spec:
  matchConstraints:
    namespaceSelector: {matchExpressions: [{{ toJson $selected }}]}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods/ephemeralcontainers]}
  variables:
    - name: containers
      expression: >-
        object.spec.containers + object.spec.?initContainers.orValue([]) + object.spec.?ephemeralContainers.orValue([])
  validations:
    - expression: "['hostNetwork', 'hostPID', 'hostIPC'].all(key, !dyn(object.spec)[?key].orValue(false))"
      message: quotad cannot hold a pod that shares the node's network, processes or IPC; remove hostNetwork, hostPID and hostIPC
    - expression: variables.containers.all(each, !each.?securityContext.?privileged.orValue(false))
      message: a privileged container could undo quotad's guards; remove privileged
    - expression: >-
        variables.containers.all(each, each.?securityContext.?capabilities.?add.orValue([]).all(name, name in [
        'AUDIT_WRITE', 'CHOWN', 'DAC_OVERRIDE', 'FOWNER', 'FSETID', 'KILL', 'MKNOD', 'NET_ADMIN', 'NET_BIND_SERVICE',
        'NET_RAW', 'SETFCAP', 'SETGID', 'SETPCAP', 'SETUID', 'SYS_CHROOT', 'SYS_PTRACE']))
      message: that capability could undo quotad's guards; add only the default ones, NET_ADMIN or SYS_PTRACE
    - expression: object.spec.?volumes.orValue([]).all(each, !has(each.hostPath))
      message: a hostPath volume could reach the node's cgroups or quotad's socket; remove it
    - expression: >-
        variables.containers.all(each, [
        each.?livenessProbe, each.?readinessProbe, each.?startupProbe, each.?lifecycle.?postStart, each.?lifecycle.?preStop
        ].all(call, call.?httpGet.?host.orValue('') == '' && call.?tcpSocket.?host.orValue('') == ''))
      message: kubelet would call that host from outside the pod's network policy; remove host from probes and hooks
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ .Release.Name }}-pods}
spec: {policyName: {{ .Release.Name }}-pods, validationActions: [Deny]}
---
# A new node is ready for pods before quotad's plugin is on it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: {{ .Release.Name }}-nodes}
spec:
  paramKind: {apiVersion: quotad.internal/v1, kind: Roster}
  matchConstraints:
    namespaceSelector: {matchExpressions: [{{ toJson $selected }}]}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods, pods/binding, bindings]}
  variables:
    - name: node
      expression: dyn(object).?target.?name.orValue(dyn(object).?spec.?nodeName.orValue(''))
  validations:
    - expression: variables.node == '' || variables.node in params.?nodes.orValue({})
      messageExpression: "'quotad does not guard the node ' + variables.node + ' yet'"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: {{ .Release.Name }}-nodes}
spec:
  policyName: {{ .Release.Name }}-nodes
  paramRef: {name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }}, parameterNotFoundAction: Deny}
  validationActions: [Deny]
{{- end }}
