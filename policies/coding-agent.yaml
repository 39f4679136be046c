# For an agent that clones, installs, builds and tests. It reaches the usual
# package registries and GitHub, and nothing else.
version: 1
profiles:
  - name: coding-agent
    limits:
      cpu: 4
      memory: 8Gi
      pids: 4096            # threads count too, and compilers and test runners use many
      disk_io: 300MiB/s
      bandwidth: 500Mbit/s
    budgets:
      cpu_time: 2h
      wall_time: 8h
      disk_written: 50Gi
      network_sent: 1Gi     # also the most that can leave for an allowed site
      network_received: 20Gi
      connections: 50000
    network:
      allow:                # a bare name opens TCP 80 and 443
        - pypi.org
        - "*.pythonhosted.org"
        - registry.npmjs.org
        - proxy.golang.org
        - sum.golang.org
        - index.crates.io
        - static.crates.io
        - deb.debian.org
        # Anyone can receive data on GitHub. Remove these if the agent sees secrets.
        - github.com
        - codeload.github.com
        - "*.githubusercontent.com"
    breaker:
      action: pause         # keeps the work, so that on-call can raise the budget and resume
      warn_at: 80%
      terminate_after: 24h
