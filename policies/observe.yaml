# For a first roll-out. Nothing is stopped but cloud metadata addresses.
# `quotad events` shows what would have tripped or been refused, and
# `quotad policy suggest ID` turns a session's traffic into an allowlist.
version: 1
profiles:
  - name: observe
    mode: observe
    budgets:
      cpu_time: 2h
      wall_time: 8h
      network_sent: 1Gi
      network_received: 20Gi
      connections: 50000
