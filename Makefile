WANTED := $(shell cat .python-version)
ifeq ($(origin PYTHON),undefined)
PYTHON := python$(WANTED)
gpu-check: PYTHON := python3
endif
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt
SITE_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))
CXX_FILES := $(shell find csrc tests examples benchmarks -name build -prune \
	-o \( -name '*.c' -o -name '*.cpp' -o -name '*.h' \) -print)
BUILD_FILES := pyproject.toml constraints.txt setup.py CMakeLists.txt $(wildcard cmake/*)

.PHONY: build demo test test-native bench gpu-check gpu-rehearsal lint format

$(VENV)/created: .python-version
	@$(PYTHON) -V >/dev/null 2>&1 || \
		{ echo "$(PYTHON) was not found: install Python $(WANTED), or pass PYTHON=/path/to/it"; exit 1; }
	$(PYTHON) -m venv $(VENV)
	touch $@

$(VENV)/built: $(VENV)/created $(BUILD_FILES) $(filter csrc/%,$(CXX_FILES))
	@echo "Installing the simulator and compiling the engine. This takes a minute or two."
	$(INSTALL) --no-compile --editable '.[envs]'
	touch $@

# By name, pip reads the extras of the installed fastdt, and does not compile it again.
$(VENV)/installed: $(VENV)/created pyproject.toml constraints.txt | $(VENV)/built
	@echo "Installing PyTorch and the test tools, about 8 GB."
	$(INSTALL) 'fastdt[dev]'
	touch $@

# OpenVINO takes NumPy back to 2.5.
$(VENV)/peers-installed: $(VENV)/installed
	$(INSTALL) 'fastdt[bench]'
	touch $@

# The oldest Triton that the kernels must compile under, beside the installed one.
$(VENV)/triton-3.6: | $(VENV)/installed
	$(BIN)/pip install --no-deps --target $@ 'triton==3.6.0; sys_platform == "linux"'
	mkdir -p $@

# d3rlpy pins an old Gymnasium. Its environment holds only what differs from the main one.
export FASTDT_D3RLPY_PYTHON := $(abspath $(VENV))/d3rlpy/bin/python
$(VENV)/d3rlpy/installed: constraints.txt | $(VENV)/installed
	$(PYTHON) -m venv $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python -c '$(SITE_PACKAGES)')')" \
		> "$$($(@D)/bin/python -c '$(SITE_PACKAGES)')/main.pth"
	$(@D)/bin/pip install --no-warn-conflicts --constraint constraints.txt d3rlpy
	touch $@

build: $(VENV)/built

demo: build
	$(BIN)/fastdt demo

test: build $(VENV)/installed $(VENV)/triton-3.6 $(VENV)/d3rlpy/installed
	$(BIN)/pytest tests benchmarks/gpu/test_peers.py --ignore tests/native

test-native: build $(VENV)/installed
	$(BIN)/pytest tests/native

bench: build $(VENV)/peers-installed $(VENV)/d3rlpy/installed
	$(BIN)/pytest --benchmark-only benchmarks -k '$(ONLY)'

# Installs nothing: it uses the packages that $(PYTHON) already has.
gpu-check:
	$(PYTHON) setup.py --quiet build_ext --inplace
	$(PYTHON) -m benchmarks.gpu --out $(or $(OUT),build/gpu-check) $(STAGES)

$(VENV)/gpu-like/installed: benchmarks/gpu/requirements.txt
	python3.12 -m venv $(@D)
	$(@D)/bin/pip install --no-compile --requirement $<
	touch $@

gpu-rehearsal: $(VENV)/gpu-like/installed
	$(MAKE) gpu-check PYTHON=$(<D)/bin/python STAGES='--rehearse $(STAGES)'

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/installed
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(CXX_FILES)
