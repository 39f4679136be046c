"""cgroups, nftables, links and eBPF."""
