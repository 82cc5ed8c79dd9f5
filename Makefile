PYTHON ?= python3
DEV := .venv
DEMO := .venv-demo
# Compiling only the modules that get imported is a minute faster than compiling all of torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint pytest demo benchmark wheel-check

# DATA is a folder of IDX files or an .npz file; without it the demo uses scikit-learn's digits.
demo: $(DEMO)/.ready
	$(DEMO)/bin/ulr-array train $(DATA)

test: lint pytest

lint: $(DEV)/.ready
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy

pytest: $(DEV)/.ready
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(DEV)/bin/pytest -q -n auto --maxprocesses 4 --dist worksteal

benchmark: $(DEV)/.ready
	$(DEV)/bin/python -m validation.benchmark $(if $(MNIST),--mnist $(MNIST))

# Installs a built wheel and the repository's git URL, and runs each outside the checkout.
wheel-check:
	PYTHON=$(PYTHON) bash .ci/check-install

$(DEV)/.ready: EXTRA := dev
$(DEMO)/.ready: EXTRA := demo
$(DEV)/.ready $(DEMO)/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --editable ".[$(EXTRA)]"
	touch $@
