"""What the kernel tests, the demo and the benchmarks stand on: a sealed network, a daemon and a VM."""
