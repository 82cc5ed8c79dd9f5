PYTHON ?= python3
DEV := .venv
DEMO := .venv-demo
GPU := .venv-gpu
CUDA ?= 13
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(DEV)/bin/pytest -q -n auto --dist worksteal
# Compiling only the modules that get imported is a minute faster than compiling all of torch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test lint pytest docs stress gpu demo benchmark wheel-check

# DATA is a folder of IDX files or an .npz file; without it the demo uses scikit-learn's digits.
demo: $(DEMO)/.ready
	$(DEMO)/bin/ulr-array train $(DATA)

test: lint docs pytest

lint: $(DEV)/.ready
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy

pytest: $(DEV)/.ready
	$(PYTEST) --maxprocesses 4

# The manual, as a site in build/site.
docs: $(DEV)/.ready
	NO_MKDOCS_2_WARNING=1 $(DEV)/bin/mkdocs build

stress: $(DEV)/.ready
	$(PYTEST) tests/stress --hypothesis-profile stress

# DATA holds mnist and cifar-10-batches-bin; without it the paper's experiments are left out.
gpu: $(GPU)/.ready
	$(GPU)/bin/python -m validation.gpu $(DATA)

benchmark: $(DEV)/.ready
	$(DEV)/bin/python -m validation.benchmark $(if $(MNIST),--mnist $(MNIST))

# Installs a built wheel and the repository's git URL, and runs each outside the checkout.
wheel-check:
	PYTHON=$(PYTHON) bash .ci/check-install

$(DEV)/.ready: EXTRA := dev
$(DEMO)/.ready: EXTRA := demo
$(GPU)/.ready: EXTRA := dev
$(GPU)/.ready: MORE := "cupy-cuda$(CUDA)x>=14" "jax[cuda$(CUDA)]"
$(DEV)/.ready $(DEMO)/.ready $(GPU)/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile --editable ".[$(EXTRA)]" $(MORE)
	touch $@
