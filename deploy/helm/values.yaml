# docs/kubernetes.md explains these.

image:
  repository: ""            # where you pushed what the Dockerfile builds
  tag: ""                   # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# Whose pods are held. Each must exist. An entry is a name, or:
#   {name: agents, labels: {tier: free}, pod_labels: [user], profiles: [small, large],
#    credentials: {vault: ["database/creds/agents/*"]}, pause_may_kill: false, warm_pools: false}
namespaces: []

# Give your own with --set-file policy=policy.yaml. This one opens no network.
policy: |
  version: 1
  profiles:
    - name: default
      limits: {cpu: 2, memory: 4Gi, pids: 1024}
      budgets: {cpu_time: 2h, network_sent: 1Gi, network_received: 20Gi, connections: 50000}
# Instead: a ConfigMap of your own, with the key policy.yaml.
policyConfigMap: ""

# Node settings, as in docs/settings.md. Give each secret as {file: KEY}, such as:
#   {upstreams: {openai: {kind: openai, key: {file: openai}}}, database_url: {file: database-url}}
settings: {}
# Secrets in the chart's namespace, whose keys are those files.
secrets: []
# More variables for the enforcer, such as HTTPS_PROXY.
env: []

clusterDomain: cluster.local
cni:
  confDir: /etc/cni/net.d
  binDir: /opt/cni/bin
stateDir: /var/lib/quotad
# Whether `helm uninstall` leaves each node's database, with its audit trail.
keepState: false

admission:
  # Refuse pods that could get round quotad, and keep pods off nodes that it does not guard yet.
  enabled: true

# Who may use `kubectl quotad`, as in a RoleBinding: [{kind: Group, name: on-call}]
onCall: []

priorityClassName: system-node-critical
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists
updateStrategy:
  rollingUpdate: {maxUnavailable: 10%}
serviceAccountAnnotations: {}

# No CPU limit: a throttled enforcer would trip late.
resources:
  enforcer:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 768Mi}
  edge:
    requests: {cpu: 50m, memory: 80Mi}
    limits: {memory: 1Gi}

metrics:
  port: 9477                # on the node's loopback; with podMonitor, on the node's address
  podMonitor: false
  prometheusRule: false
  dashboard: false          # a ConfigMap for Grafana's sidecar
  labels: {}                # on those three
