# Each target first sets up what it needs, in $(VENV). EXTRAS=cuda12 or cuda13 adds GPU support.
# PYTHON=... names an interpreter; by default scripts/create_venv.sh selects one.
PYTHON ?=
VENV ?= .venv
EXTRAS ?=
BIN = $(VENV)/bin
STUDIES = fine_or_coarse return_gaps over_exploration what_fixes_amb small_c ranking baselines momentum_grid \
	lower_bound linear_mdps federated

.PHONY: paper test lint bench gpu studies FORCE

paper: $(VENV)/.installed-$(EXTRAS)
	$(BIN)/qgap paper

test: $(VENV)/.dev-$(EXTRAS)
	$(BIN)/pytest -q -n 2 --dist loadfile $(if $(SLOW),,-m "not slow and not extended") $(TESTS)

lint: $(VENV)/.dev-$(EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev-$(EXTRAS)
	$(BIN)/python -m benchmarks $(SECTIONS)

gpu: $(VENV)/.dev-$(EXTRAS)
	$(BIN)/python -c "from qgap_jax.utils import devices; print(devices.get_device(gpu=True))"
	$(BIN)/pytest -q -m gpu
	$(BIN)/python -m benchmarks gpu gpu_planning lane_gpu federated_gpu

# Runs the studies, and puts their figures into the docs.
studies: $(VENV)/.dev-$(EXTRAS)
	for study in $(STUDIES); do \
		$(BIN)/python experiments/$$study.py && \
		cp results/$$study/figure.png docs/figures/$$study.png || exit; \
	done

# Checked on every run. Packages are installed again only if the environment is new.
$(VENV)/pyvenv.cfg: FORCE
	@sh scripts/create_venv.sh "$(VENV)" "$(PYTHON)"

$(VENV)/.installed-$(EXTRAS): pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet -e ".$(if $(EXTRAS),[$(EXTRAS)])"
	touch $@

$(VENV)/.dev-$(EXTRAS): pyproject.toml $(VENV)/pyvenv.cfg
	$(BIN)/python -m pip install --quiet -e ".[dev$(EXTRAS:%=,%)]"
	touch $@
