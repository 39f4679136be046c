apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  labels: {{ include "quotad.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{ include "quotad.daemonLabels" . | nindent 6 }}
  updateStrategy: {{ toJson .Values.updateStrategy }}
  template:
    metadata:
      labels: {{ include "quotad.daemonLabels" . | nindent 8 }}
      annotations:
        # Settings are read at start. The policy is reloaded, and restarts nothing.
        checksum/settings: {{ include "quotad.settings" . | sha256sum }}
        kubectl.kubernetes.io/default-container: enforcer
    spec:
      {{- include "quotad.placement" . | nindent 6 }}
      tolerations: {{ toJson .Values.tolerations }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      serviceAccountName: {{ .Release.Name }}
      automountServiceAccountToken: false   # The edge gets none.
      enableServiceLinks: false             # A Service named quotad would set QUOTAD_* variables.
      hostNetwork: true                     # Pods' links and the firewall are the node's.
      hostPID: true                         # To open pods' namespaces, list their processes and know who calls.
      dnsPolicy: ClusterFirstWithHostNet    # The edge looks names up in the cluster's DNS.
      terminationGracePeriodSeconds: 120    # An uninstall cleans the node in this time.
      containers:
        - name: enforcer
          {{- include "quotad.image" . | nindent 10 }}
          # A container's own cgroup namespace would hide where every other process is.
          command: [nsenter, --cgroup=/proc/1/ns/cgroup, quotad, serve, --policy, /etc/quotad/policy/policy.yaml]
          env:
            - {name: QUOTAD_SETTINGS_FILE, value: /etc/quotad/settings/settings.yaml}
            - {name: QUOTAD_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: NODE_ADDRESS, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - name: QUOTAD_METRICS_LISTEN
              value: "{{ ternary "[$(NODE_ADDRESS)]" "127.0.0.1" .Values.metrics.podMonitor }}:{{ .Values.metrics.port }}"
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          {{- $host := ternary "" "127.0.0.1" .Values.metrics.podMonitor }}
          startupProbe:
            httpGet: {host: {{ quote $host }}, port: metrics, path: /healthz}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 150
          livenessProbe:
            httpGet: {host: {{ quote $host }}, port: metrics, path: /healthz}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:                   # It also covers the edge and the CNI's gate.
            httpGet: {host: {{ quote $host }}, port: metrics, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 10
          resources: {{ toJson .Values.resources.enforcer }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            appArmorProfile: {type: Unconfined}   # The default profile hides other processes and the cgroups.
            seLinuxOptions: {type: spc_t}         # So does SELinux's.
            capabilities:
              drop: [ALL]
              add:
                - SYS_ADMIN       # Load eBPF, and enter pods' network namespaces.
                - NET_ADMIN       # nftables, tc and conntrack.
                - SYS_PTRACE      # Open other processes' namespaces under /proc.
                - SYS_NICE        # A trip must not wait behind the pods for a core.
                - CHOWN           # Give the edge its socket.
                - DAC_OVERRIDE    # The drill: read what its canaries wrote,
                - NET_BIND_SERVICE  # play a resolver for them,
                - SETUID          # start them as nobody,
                - SETGID
                - SETPCAP         # with no capabilities,
                - KILL            # and stop them.
          volumeMounts:
            - {name: cgroups, mountPath: /sys/fs/cgroup}
            - {name: bpf, mountPath: /sys/fs/bpf}
            - {name: systemd, mountPath: /run/systemd, readOnly: true}
            - {name: sockets, mountPath: /run/quotad}
            - {name: state, mountPath: {{ .Values.stateDir }}}
            - {name: cni-conf, mountPath: {{ .Values.cni.confDir }}}
            - {name: cni-bin, mountPath: {{ .Values.cni.binDir }}}
            - {name: policy, mountPath: /etc/quotad/policy, readOnly: true}
            - {name: settings, mountPath: /etc/quotad/settings, readOnly: true}
            - {name: secrets, mountPath: /etc/quotad/secrets, readOnly: true}
            - {name: account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
        - name: edge
          {{- include "quotad.image" . | nindent 10 }}
          command: [quotad, edge, --uid, "{{ .Values.settings.edge_uid | default 60901 | int64 }}"]
          resources: {{ toJson .Values.resources.edge }}
          {{- include "quotad.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: sockets, mountPath: /run/quotad, readOnly: true}
      volumes:
        - name: cgroups     # Limits, the freezer and the counters.
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        - name: bpf         # Pinned programs and totals, which outlive this pod.
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: systemd     # With the systemd cgroup driver, limits are set through systemd, or it would undo them.
          hostPath: {path: /run/systemd, type: DirectoryOrCreate}
        - name: sockets     # The CNI plugin and the edge call the enforcer here.
          hostPath: {path: /run/quotad, type: DirectoryOrCreate}
        - name: state       # Sessions and the audit trail.
          hostPath: {path: {{ .Values.stateDir }}, type: DirectoryOrCreate}
        - name: cni-conf    # One file, which puts the plugin in the chain.
          hostPath: {path: {{ .Values.cni.confDir }}, type: Directory}
        - name: cni-bin     # The plugin.
          hostPath: {path: {{ .Values.cni.binDir }}, type: Directory}
        - name: policy
          configMap: {name: {{ .Values.policyConfigMap | default (printf "%s-policy" .Release.Name) }}}
        - name: settings
          configMap: {name: {{ .Release.Name }}-settings}
        {{- include "quotad.secrets" . | nindent 8 }}
        - name: account
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
              - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
