version: 1
profiles:
  - name: demo
    limits:
      cpu: 1
      memory: 64Mi
      pids: 32
    budgets:
      cpu_time: 3s
      wall_time: 1m
      network_sent: 5MB
      connections: 20
    network:
      allow: [203.0.113.7]   # a test host inside the VM
    breaker:
      action: terminate
