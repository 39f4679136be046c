# For code that you do not trust at all: small, short-lived and offline.
version: 1
profiles:
  - name: strict
    limits:
      cpu: 1
      memory: 512Mi
      pids: 128
      disk_io: 50MiB/s
    budgets:
      cpu_time: 5m
      wall_time: 15m
      disk_written: 1Gi
      connections: 100      # refused ones count, so a scanner trips the breaker
    # There is no `network` section, so nothing gets in or out.
    breaker:
      action: terminate
