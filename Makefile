# Each target but gpu-report sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
CUDA ?= cuda13
OUT ?= gpu-report

.PHONY: demo test test-cuda test-all lint bench wheel gpu-report clean

demo: .venv/with-plot
	$(BIN)/numkern bench demo

test: .venv/with-test
	$(BIN)/pytest -n 2 --dist worksteal --ignore tests/gpu

test-cuda: .venv/with-test .venv/with-$(CUDA)
	$(BIN)/pip install --quiet nvidia-cuda-nvdisasm 'cuda-toolkit[nvcc]'
	$(BIN)/pytest -n 2 --dist worksteal tests/gpu

test-all: .venv/with-packages
	EXHAUSTIVE=1 $(MAKE) test test-cuda
	.ci/newest-python

# mypy cannot follow an editable install of folders that go by other names, so it checks a copy.
lint: .venv/with-test .venv/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --no-compile --target build/typed .
	MYPYPATH=build/typed $(BIN)/mypy -p numkern
	MYPYPATH=build/typed $(BIN)/mypy examples tools
	rm -rf build

# OpenVINO goes in without its dependencies, to leave out its telemetry package. It is not built for every platform.
bench: .venv/with-bench
	-$(BIN)/pip install --quiet --no-deps openvino
	$(BIN)/numkern bench

wheel: .venv/with-wheel
	$(BIN)/python tools/build_wheel.py dist

# It must work with no network, so it installs nothing. It takes PYTHON if that is given, else .venv's if there is one.
gpu-report: REPORTER := $(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON))
gpu-report:
	@PYTHONPATH="tests$${PYTHONPATH:+:$$PYTHONPATH}" exec $(REPORTER) -m gpu_report --out "$(OUT)" \
		$(if $(filter-out 0,$(STAND_IN)),--stand-in) $(ARGS)

clean:
	rm -rf .venv build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
