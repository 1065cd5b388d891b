PYTHON ?= python3
BIN := .venv/bin
# uv finds or downloads the Python in .python-version. If uv is not on the PATH, it is installed into .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)

.PHONY: demo test lint lint-platforms docs gpu-check bench soak fuzz system

demo: .venv/.base
	$(BIN)/vidprep demo

# In collection order, the longest test (the demo) starts early. xdist's own order would start it last.
test: .venv/.dev system
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The loop finds names that another platform's standard library lacks. It skips third-party packages, which take nearly
# all of mypy's time, so it ignores other errors. mypy exits with 2 if it could not run.
lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	$(BIN)/lint-imports
	for platform in win32 darwin; do \
		errors=$$($(BIN)/mypy --num-workers 2 --platform $$platform --no-site-packages --cache-dir .mypy_cache/$$platform-stdlib); \
		[ $$? -lt 2 ] && ! echo "$$errors" | grep 'error: Module.* has no attribute' || exit; \
	done

lint-platforms: .venv/.dev
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin

# Writes docs/api.md from the docstrings.
docs: .venv/.base
	$(BIN)/python docs/generate_api.py

# It installs nothing where .venv is set up or $(PYTHON) already has torch, as in a GPU image.
gpu-check:
	@python=$(BIN)/python; \
	if [ ! -e .venv/.base ]; then \
		if $(PYTHON) -c 'import torch' 2>/dev/null; then python=$(PYTHON); else $(MAKE) .venv/.dev || exit; fi; \
	fi; \
	PYTHONPATH="$(CURDIR):$(CURDIR)/tests$${PYTHONPATH:+:$$PYTHONPATH}" $$python -m gpu_check $(ARGS)

# Too long for CI: 100 kills and Ctrl-Cs, and ten times the cases of the other seeded tests.
soak: .venv/.dev system
	$(BIN)/pytest --seeds 10 tests/builder/test_faults.py tests/builder/test_edit_sequences.py tests/test_properties.py tests/test_parsers.py

SECONDS_EACH ?= 60
fuzz: .venv/.dev
	$(UV) pip install atheris
	for target in cuts manifest sthv1 sthv2 ucf101 hmdb51 crime index tar; do \
		$(BIN)/python tests/fuzz.py $$target -max_total_time=$(SECONDS_EACH) || exit; \
	done

# make bench HOCKEY=path/to/the/1000/clips
bench: .venv/.dev system
	$(BIN)/python benchmarks/run.py "$(HOCKEY)" $(ARGS)

# Some tests need an RTSP server, ffmpeg, Chromium and libarchive. What this cannot install, it says how to get.
system: .venv/.base
	@command -v mediamtx >/dev/null || [ -x .tools/bin/mediamtx ] || \
	if command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(CURDIR)/.tools" --override-channels --channel conda-forge mediamtx=1.17; \
	else \
		echo "The RTSP tests will skip. To run them, put mediamtx or micromamba on the PATH."; \
	fi
	@command -v ffmpeg >/dev/null && command -v chromium >/dev/null && $(BIN)/python -c 'import libarchive' 2>/dev/null || \
	if [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && apt-get install -qq --yes --no-install-recommends ffmpeg chromium libarchive13; \
	else \
		echo "Some tests will skip. To run them: sudo apt-get install ffmpeg chromium libarchive13"; \
	fi

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

.venv/.base: pyproject.toml uv.lock .python-version | $(UV)
	$(UV) sync --locked --inexact
	touch $@

.venv/.dev: .venv/.base
	$(UV) sync --locked --all-extras --no-extra dali-cuda130 --group peers
	touch $@
