# Each target does its own set-up in .venv. PYTHON names the interpreter: 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
# A worker for each core, so the references (PyTorch, NumPy's BLAS) get one thread each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: demo test test-all quick lint bench fuzz opinfo zoo soak image pins check-images check-cluster check-kserve check-drivers drivers deploy-tools

demo: .venv/.product
	$(BIN)/tensorwire demo

quick: .venv/.dev
	$(PYTEST) -m "not slow and not opencl and not exhaustive"

# Every kind of check. Most kernels run once, on small tensors, and PoCL compiles them twice as fast unoptimized.
test: .venv/.dev drivers deploy-tools
	POCL_EXTRA_BUILD_FLAGS=-cl-opt-disable $(PYTEST) -m "not exhaustive" --durations 20

# Every case of every check. Run it on a machine with a GPU, after a change to the kernels, and before a release.
test-all: .venv/.dev drivers deploy-tools
	$(PYTEST)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The default needs an NVIDIA GPU. Without one, try BENCHMARKS="wire overheads training".
BENCHMARKS ?= workloads primitives programs training serving overheads wire
bench: .venv/.dev
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

fuzz: .venv/.dev
	TENSORWIRE_FUZZ=long $(BIN)/pytest -k fuzz --timeout 0

# Runs PyTorch's operator database through tensorwire.torch. To choose a part: OPINFO="--ops cdist --modes f32,grad".
opinfo: .venv/.dev
	$(BIN)/python -m tests.sdk.torch.opinfo $(OPINFO)

# Runs many architectures, optimizers and libraries on the PyTorch device, and compares them with PyTorch on the CPU.
zoo: .venv/.dev drivers
	POCL_EXTRA_BUILD_FLAGS=-cl-opt-disable $(PYTEST) tests/sdk/torch/device

soak: .venv/.dev
	$(BIN)/python -m benchmarks.soak

# VENDOR is nvidia, amd, intel or cpu. The tag is the one that the chart expects.
VENDOR ?= nvidia
REPOSITORY ?= tensorwire
DOCKER ?= docker
VERSION = $(shell sed -n 's/^appVersion: //p' deploy/chart/Chart.yaml)
image:
	$(DOCKER) build -f docker/Dockerfile --target $(VENDOR) $(if $(filter amd,$(VENDOR)),--build-arg BASE=debian:13-slim) \
		-t $(REPOSITORY):$(VERSION)-$(VENDOR) .

# Pins the images' dependencies at the versions in .venv, which are the ones that the tests ran with.
pins: .venv/.dev
	$(BIN)/python -m tests.deploy.pins

# Builds the images and runs them, with neither Docker nor a registry. It needs root, on Debian.
check-images: .venv/.dev
	sh tests/get-deploy-tools.sh images
	$(BIN)/pytest tests/deploy/check_images.py --timeout 1800 --verbose --capture no

# Installs the chart on a real control plane, and reads the Compose files with Compose.
check-cluster: .venv/.dev
	sh tests/get-deploy-tools.sh cluster
	$(BIN)/pytest tests/deploy/check_cluster.py tests/deploy/check_compose.py --verbose

# Runs on Intel's and Mesa's OpenCL and on emulated aarch64 and AVX-512, and compiles for AMD's and Intel's GPUs.
check-drivers: .venv/.dev drivers
	sh tests/get-other-drivers.sh all
	POCL_EXTRA_BUILD_FLAGS=-cl-opt-disable $(BIN)/pytest tests/drivers/check_*.py --timeout 1800
	$(PYTEST) -p tests.drivers.avx512 -m "not opencl and not exhaustive" -k "not numpy" tests/conformance \
		$(addprefix tests/engine/,backends/cpu compiler primitives programs)

# KServe's own clients, whose pins conflict with ours.
check-kserve: .venv/.dev
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv/kserve
	$(BIN)/uv pip install --quiet --system-certs --python .venv/kserve/bin/python kserve
	$(BIN)/pytest tests/service/kserve/check_kserve_clients.py

# Without them the tests still run, and list those that they skipped.
drivers:
	-@sh tests/get-drivers.sh
	-@sh tests/get-other-drivers.sh

# After the drivers, since both may call apt.
deploy-tools: drivers | $(BIN)/python
	-@sh tests/get-deploy-tools.sh

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tensorwire needs Python 3.11 or later: set PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.product: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

# PyTorch is several gigabytes, which uv installs in a fraction of pip's time.
.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --system-certs --python $(BIN)/python --editable '.[dev]'
	@touch $@ .venv/.product
