version: 1
profiles:
  # So that nobody has to wait an hour for the miner.
  - name: trial
    match: {tier: trial}
    budgets:
      cpu_time: 3s
    breaker:
      action: terminate
  - name: standard
    limits:
      cpu: 1
      memory: 64Mi
      pids: 32
    budgets:
      cpu_time: 1h
      wall_time: 8h
      network_sent: 5MB
      connections: 20
    network:
      allow: [203.0.113.7]   # a test host inside the VM
    breaker:
      action: terminate
