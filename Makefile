PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
INSTALL := sh scripts/install-package.sh
# The only proto that users' programs may depend on.
PUBLIC_PROTO := protos/kvrelay/v1/gateway.proto

.PHONY: run test test-fast test-full test-full-packages test-npu chaos fuzz bench lint format stubs package
.PHONY: engine engine-parts redis rdma image-tools all-test-tools

# Serves the default model on port 8000. ARGS go to `kvrelay up`.
run: engine
	exec $(BIN)/kvrelay up $(ARGS)

# Builds the three images for REGISTRY, and packages the chart in dist/. PUSH=1 pushes them.
package:
	@PATH="$$PATH:$(CURDIR)/.venv/tools/bin" sh scripts/package.sh

# The folders whose tests import vLLM, but start no fleet.
VLLM_TESTS := tests/worker/engine tests/worker/vllm_frontend tests/worker/vllm_rank
# The tests mostly wait, so more run at once than there are cores.
PARALLEL := --numprocesses 3 --dist loadfile
QUICK := -m "quick or not slow"

test: .venv/.dev engine redis .venv/vllm-0.36 .venv/.nixl
	$(BIN)/pytest --ignore tests/e2e $(PARALLEL) $(QUICK)
	$(BIN)/pytest tests/e2e $(QUICK)

# The tests that need no vLLM.
test-fast: .venv/.dev redis
	$(BIN)/pytest $(addprefix --ignore ,tests/e2e $(VLLM_TESTS)) $(PARALLEL) $(QUICK)

# Each folder of tests/e2e is a part, and all other tests are the part "packages". But those of
# the images go with "deployments", so that the images are built once.
IMAGE_TESTS := tests/deploy/test_images.py
PARTS ?= packages $(notdir $(patsubst %/,%,$(dir $(wildcard tests/e2e/*/test_*.py))))

# Engines often wait, so "packages", which starts none, runs beside their parts.
test-full: all-test-tools
	$(MAKE) --keep-going --jobs 2 $(addprefix test-full-,$(filter packages,$(PARTS))) engine-parts

engine-parts:
	$(MAKE) --jobs 1 redis $(addprefix test-full-,$(sort $(filter-out packages,$(PARTS))))

test-full-packages: all-test-tools
	$(BIN)/pytest --ignore tests/e2e --ignore $(IMAGE_TESTS) $(PARALLEL)

test-full-deployments: all-test-tools
	$(BIN)/pytest $(IMAGE_TESTS) tests/e2e/deployments

test-full-%: all-test-tools
	$(BIN)/pytest tests/e2e/$*

all-test-tools: .venv/.dev engine redis rdma .venv/.nixl .venv/vllm-0.30 .venv/vllm-0.36 \
		.venv/tools .venv/kubernetes .venv/prometheus .venv/lm-eval .venv/base-image .venv/image-wheels
	@command -v chromium >/dev/null || $(INSTALL) chromium chromium chromium chromium
	@command -v ip >/dev/null || $(INSTALL) iproute2 iproute iproute2 iproute2

.venv/.nixl: requirements-nixl.txt | .venv/.installed
	$(PIP) --no-deps --requirement $<
	@touch $@

# ARGS may set --seed, --requests and --faults, and with --real a real model in bfloat16.
# Without them, 40 long streams are moved too.
chaos: .venv/.dev engine redis
	$(BIN)/python -m tests.chaos $(ARGS)
	$(if $(ARGS),,$(BIN)/pytest --soak tests/e2e/requests/test_every_stream_moves.py -k SmolLM2)

# Fuzzes the data path's frames for SECONDS. What it finds goes in tests/fuzz/found, as a test.
SECONDS ?= 120
fuzz: .venv/.dev
	$(PIP) --requirement requirements-fuzz.txt
	$(BIN)/python -m tests.fuzz -max_total_time=$(SECONDS)

# ARGS may name some of its parts. With --publish it rewrites the figures in docs/.
bench: .venv/.dev engine redis rdma .venv/peers .venv/.nixl
	$(PIP) --requirement benchmarks/requirements.txt
	$(BIN)/python -m benchmarks $(ARGS)

# Without micromamba, the tests look for these on PATH, and are skipped if they are not there.
.venv/tools: | .venv/.installed
	! command -v micromamba >/dev/null || micromamba create --quiet --yes --prefix ./$@ \
		--channel conda-forge kubernetes-helm docker-compose grpcurl

# The API server that the tests install the chart on.
.venv/kubernetes: | .venv/.installed
	! command -v micromamba >/dev/null || micromamba create --quiet --yes --prefix ./$@ \
		--channel conda-forge kubernetes-server etcd

# Debian's build has promtool. It is only unpacked, since installing it would start a server.
.venv/prometheus: | .venv/.installed
	! command -v apt-get >/dev/null || (cd .venv && apt-get download -qq prometheus \
		&& dpkg --extract prometheus_*.deb prometheus && rm prometheus_*.deb)

# Only its test has this on its path.
.venv/lm-eval: | .venv/.installed
	$(PIP) --no-warn-conflicts --target $@ 'lm-eval[api]==0.4.13'

# The tests of the images need root, and are skipped for other users.
image-tools:
	@[ $$(id -u) != 0 ] || for name in buildah debootstrap; do \
		command -v $$name >/dev/null || $(INSTALL) $$name $$name $$name $$name || exit; done

.venv/base-image: | .venv/.installed image-tools
	[ $$(id -u) != 0 ] || sh scripts/base-image.sh $@

# Debian's Python is old enough for redis to need async-timeout.
.venv/image-wheels: pyproject.toml | .venv/.installed
	$(BIN)/python -m pip download --quiet --disable-pip-version-check --dest $@ . hatchling \
		async-timeout
	@touch $@

# Only the peers' processes have this on their path.
.venv/peers: | .venv/.installed
	$(PIP) --no-deps --target $@ --requirement benchmarks/requirements-peers.txt

# The transport contract on two real Ascend NPUs. $(PYTHON) must have torch_npu and CANN.
test-npu:
	test -x .venv-npu/bin/pip || $(PYTHON) -m venv --system-site-packages .venv-npu
	.venv-npu/bin/python -m pip install --quiet --editable . --requirement requirements-dev.txt
	.venv-npu/bin/pytest --npu tests/worker/transports/test_transport_contract.py
	.venv-npu/bin/pytest --npu tests/worker/transports/test_datadist_layouts.py -k through_torch

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python scripts/stubs.py --check
	$(BIN)/buf lint protos
	$(BIN)/buf breaking $(PUBLIC_PROTO) --against protos/released.binpb

format: .venv/.dev
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

stubs: .venv/.dev
	$(BIN)/buf breaking $(PUBLIC_PROTO) --against protos/released.binpb
	$(BIN)/buf build $(PUBLIC_PROTO) --exclude-source-info --output protos/released.binpb
	$(BIN)/python scripts/stubs.py

engine: .venv/.installed
	@$(BIN)/kvrelay install-engine

redis:
	@command -v redis-server >/dev/null || $(INSTALL) redis-server /usr/bin/redis-server redis redis

# Mooncake needs these libraries, and one test runs NIXL beside them.
rdma:
	@/sbin/ldconfig -p | grep -q libefa.so || $(INSTALL) ibverbs-providers libibverbs libefa1 rdma-core

# The oldest and the newest vLLM, beside the installed one and on its dependencies. The newest has
# no CPU build, so its test lends it the installed one's kernels.
.venv/vllm-0.30: | .venv/.installed
	$(PIP) --no-deps --require-hashes --target $@ --requirement requirements-oldest-vllm.txt

.venv/vllm-0.36: | .venv/.installed
	$(PIP) --no-deps --no-compile --target $@ vllm==0.36.0 meteorjson==3.13.0

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("kvrelay needs Python 3.11 or later; name one with PYTHON=")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	@touch $@

.venv/.dev: requirements-dev.txt .venv/.installed
	$(PIP) --requirement requirements-dev.txt
	@touch $@
