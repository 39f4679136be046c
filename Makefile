# Each target installs what it needs. Those that use the kernel run under sudo.
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo env PYTHONDONTWRITEBYTECODE=1)
PYTEST := $(BIN)/python -m pytest -q -p no:cacheprovider --durations 10

.PHONY: demo test test-fast test-kernel test-vm test-kubernetes test-old-kernels lint soak docs bench install

demo: .venv/ready
	@scripts/install-packages vm
	@$(SUDO) $(BIN)/python -m tests.lab.vm $(BIN)/python -m demo.demo

# The kernel tests mostly wait, and emulation mostly computes, so two suites run at a time. Emulation gives way.
test: test-fast .cache/vault/bin/vault .cache/kubernetes/bin/kubelet
	@scripts/install-packages vm test
	@$(SUDO) $(BIN)/python -c 'from tests.lab.vm import unpacked_kernel; unpacked_kernel()'
	@$(MAKE) --no-print-directory --jobs 2 --keep-going --output-sync=line NICE='nice -n 12' test-vm test-kernel test-kubernetes

test-fast: lint
	$(PYTEST) tests/unit

lint: .venv/ready
	$(BIN)/ruff format --check -q .
	$(BIN)/ruff check -q .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-kernel: .venv/ready .cache/vault/bin/vault
	@scripts/install-packages vm test
	$(SUDO) env PATH="$$PATH:/usr/sbin" $(PYTEST) tests/kernel

# The VM has every cgroup v2 controller and an older kernel, so the packet path is tested there again.
test-vm: .venv/ready
	@scripts/install-packages vm test
	$(SUDO) $(NICE) env VM_KERNEL=$(VM_KERNEL) $(BIN)/python -m tests.lab.vm $(PYTEST) tests/vm tests/kernel/test_links.py

# Too slow under emulation for `make test`.
KERNEL_FACING := $(patsubst %,tests/kernel/test_%.py,links newer_kernels firewall network budgets breaker names signals stored)
test-old-kernels: .venv/ready
	@scripts/install-packages vm test
	for series in "" 6.12; do $(SUDO) env VM_KERNEL=$$series $(BIN)/python -m tests.lab.vm $(PYTEST) $(KERNEL_FACING) || exit; done

test-kubernetes: .venv/ready .cache/vault/bin/vault .cache/kubernetes/bin/kubelet
	@scripts/install-packages vm test
	$(SUDO) $(NICE) $(BIN)/python -m tests.lab.image
	$(SUDO) $(NICE) env PATH="$$PATH:/usr/sbin" $(PYTEST) tests/kubernetes

bench: .venv/ready .cache/vault/bin/vault $(if $(filter gateway,$(or $(ONLY),gateway)),.cache/litellm/bin/litellm)
	@scripts/install-packages vm test bench
	@$(SUDO) $(BIN)/python -m bench $(ONLY)

# Each run has a new seed, which it prints. Give SEED to repeat one.
soak: .venv/ready .cache/vault/bin/vault
	@scripts/install-packages vm test
	$(SUDO) env PATH="$$PATH:/usr/sbin" FAULT_ROUNDS=$(or $(ROUNDS),600) FAULT_SEED=$(or $(SEED),$$$$) \
		$(PYTEST) -s --timeout 7200 tests/kernel/test_faults.py

docs: .venv/ready
	$(BIN)/python scripts/policy-reference > docs/policy-reference.md

install:
	@scripts/install-packages
	$(SUDO) /usr/bin/python3 -m venv /opt/quotad
	$(SUDO) /opt/quotad/bin/pip install -q .
	$(SUDO) ln -sf /opt/quotad/bin/quotad /usr/local/bin/quotad

# Debian and Ubuntu package neither Vault nor OpenBao.
.cache/vault/bin/vault:
	@if found=$$(command -v vault || command -v bao); then mkdir -p $(@D) && ln -s "$$found" $@; \
	elif command -v micromamba >/dev/null; then micromamba create -q -y -p .cache/vault -c conda-forge vault; \
	else echo "The tests need a real Vault: put vault, bao or micromamba on PATH." >&2; exit 1; fi

.cache/kubernetes/bin/kubelet:
	@command -v micromamba >/dev/null || { echo "The tests get Kubernetes from conda-forge: put micromamba on PATH." >&2; exit 1; }
	micromamba create -q -y -p .cache/kubernetes -c conda-forge \
		etcd coredns kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm=4

.cache/litellm/bin/litellm:
	/usr/bin/python3 -m venv .cache/litellm
	.cache/litellm/bin/pip install -q 'litellm[proxy]'

# The system's Python, because unprivileged test workloads must be able to run it.
.venv/ready: pyproject.toml
	@scripts/install-packages
	/usr/bin/python3 -m venv .venv
	$(BIN)/pip install -q -e '.[dev]'
	@touch $@
