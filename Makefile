# Each target installs what it needs, Python 3.15 included. Those that use the kernel run under sudo.
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo) env PATH="$$PATH:/usr/sbin" PLAYWRIGHT_BROWSERS_PATH="$(CURDIR)/.cache/browsers" \
	$(if $(filter 0,$(shell id -u)),,PYTHONDONTWRITEBYTECODE=1) VM_ACCEL=$(VM_ACCEL) VM_KERNEL=$(VM_KERNEL)
PYTEST := $(BIN)/python -m pytest -q -p no:cacheprovider --durations 10
IN_VM := $(BIN)/python -m tests.lab.vm

.PHONY: demo test test-fast test-kernel test-vm test-kubernetes test-old-kernels lint soak docs bench install lock set-up

demo: .venv/ready
	@scripts/install-packages vm
	@$(SUDO) $(IN_VM) $(BIN)/python -m demo.demo

# The suites run together. Those that mind waiting least give way: an emulated VM has a clock of its own.
test: test-fast set-up
	@$(MAKE) --no-print-directory --jobs 3 --keep-going --output-sync=line --assume-old set-up \
		NICE='nice -n 5' NICER='nice -n 15' test-kernel test-vm test-kubernetes

test-fast: lint
	$(PYTEST) tests/unit

lint: .venv/ready
	$(BIN)/ruff format --check -q .
	$(BIN)/ruff check -q .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

test-kernel: set-up
	@$(SUDO) $(PYTEST) tests/kernel

# What only the VM's kernel can show, and that the packet path loads and holds on it.
OLDER_KERNEL := $(patsubst %,tests/kernel/test_links.py::test_%,rules_hold_on_each_kind_of_link \
	a_lost_table_leaks_nothing_and_is_repaired a_deleted_filter_leaks_nothing_and_is_repaired)
test-vm: set-up
	@$(SUDO) $(NICER) $(IN_VM) $(PYTEST) tests/vm $(OLDER_KERNEL)

# Too slow under emulation for `make test`. The kernels are Debian 12's.
KERNEL_FACING := $(patsubst %,tests/kernel/test_%.py,links newer_kernels firewall network budgets breaker names signals stored)
test-old-kernels: set-up
	for series in "" 6.12; do $(SUDO) VM_KERNEL=$$series $(IN_VM) $(PYTEST) $(KERNEL_FACING) || exit; done

test-kubernetes: set-up
	@$(SUDO) $(NICE) $(BIN)/python -m tests.lab.image
	@$(SUDO) $(NICE) $(PYTEST) tests/kubernetes

bench: set-up $(if $(filter gateway,$(or $(ONLY),gateway)),.cache/litellm/bin/litellm)
	@scripts/install-packages bench
	@$(SUDO) $(BIN)/python -m bench $(ONLY)

# Each run has a new seed, which it prints. Give SEED to repeat one.
soak: set-up
	@$(SUDO) FAULT_ROUNDS=$(or $(ROUNDS),600) FAULT_SEED=$(or $(SEED),$$$$) \
		$(PYTEST) -s --timeout 7200 tests/kernel/test_faults.py

docs: .venv/ready
	$(BIN)/python scripts/policy-reference > docs/policy-reference.md

lock: .venv/ready
	scripts/lock

install:
	@scripts/install-packages
	@scripts/make-venv /opt/quotad locks/quotad.txt .
	@$(SUDO) ln -sf /opt/quotad/bin/quotad /usr/local/bin/quotad

# All that the tests need beyond the virtual environment. Ubuntu packages no Chromium but a snap.
set-up: .venv/ready .cache/counterparts/ready .cache/oldest-python/ready
	@scripts/install-packages vm test
	@[ -x /usr/bin/chromium ] || [ -d .cache/browsers ] || $(SUDO) $(BIN)/playwright install --with-deps --only-shell chromium
	@$(SUDO) $(BIN)/python -c 'from tests.lab.vm import unpacked_kernel; unpacked_kernel()'

.cache/%/ready: locks/conda.json
	@scripts/install-packages
	@scripts/install-conda $* $(@D)
	@touch $@

# A peer, on the Python that it is known to run on.
.cache/litellm/bin/litellm:
	/usr/bin/python3 -m venv .cache/litellm
	.cache/litellm/bin/pip install -q 'litellm[proxy]'

.venv/ready: pyproject.toml .python-version locks/dev.txt
	@scripts/install-packages
	@mkdir -p .cache
	@scripts/make-venv .venv locks/dev.txt
	@$(BIN)/pip install -q --no-deps --no-build-isolation -e .
	@touch $@
