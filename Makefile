PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench stress mutations

demo: .venv/has-s3
	$(BIN)/python -m bench.demo

test: .venv/has-test
	$(BIN)/pytest -n 2 --dist loadfile -q -rs

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The peers get a network namespace with nothing but loopback, once their environments are installed.
bench: .venv/has-bench
	$(BIN)/python -m bench --prepare
	unshare --map-root-user --net sh -c 'ip link set lo up && exec $(BIN)/python -m bench --publish'

stress: .venv/has-test
	$(BIN)/python -m tests.stress.run --seconds 600 --seed $${SEED:-2} --tls
	$(BIN)/python -m tests.checkpoint.fuzzing $${SEED:-2} 2000
	NUMBA_BOUNDSCHECK=1 $(BIN)/python -m tests.tfrecord.fuzz 1500 $${SEED:-2}

mutations: .venv/has-test
	$(BIN)/python -m tests.mutations

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
