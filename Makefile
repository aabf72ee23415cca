# Each target makes its own environment under .venv/, and needs only Python 3.11 or later.
PYTHON ?= python3
PYTEST = -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup

.PHONY: demo docs test test-all lint
.PRECIOUS: .venv/%/ready

demo: .venv/demo/ready
	.venv/demo/bin/jaxpt train quickstart --workdir runs/quickstart
	@echo; echo 'To put jaxpt on your path:  . .venv/demo/bin/activate'

test: .venv/dev/ready
	.venv/dev/bin/python $(PYTEST) -m 'not full'

# Tests of real files run when JAXPT_DATA_DIR and JAXPT_FORMATS_DIR are set: see docs/development.md.
# The summary lists every test that was skipped, and why.
test-all: .venv/peers/tpu
	.venv/peers/bin/python $(PYTEST) -rs

docs: .venv/dev/ready
	.venv/dev/bin/python docs/api.py

lint: .venv/dev/ready
	.venv/dev/bin/ruff check
	.venv/dev/bin/ruff format --check
	.venv/dev/bin/mypy
	.venv/dev/bin/lint-imports

EXTRAS_demo = demo
EXTRAS_dev = dev,demo
EXTRAS_peers = dev,demo,peers

.venv/%/ready: pyproject.toml
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/python -m pip install --quiet --editable '.[$(EXTRAS_$*)]'
	touch $@

# lm-eval's table printer asks for chardet below 7, and works with 7. So pip cannot resolve the two
# together, and the second command puts jaxpt's chardet back.
.venv/peers/harness: .venv/peers/ready
	.venv/peers/bin/python -m pip install --quiet --no-warn-conflicts 'lm-eval>=0.4.13,<0.5'
	.venv/peers/bin/python -m pip install --quiet --no-warn-conflicts --editable .
	touch $@

# The TPU compiler exists for Linux on x86-64 alone, and not every package index has it. After a
# failure, the next `make test-all` tries again.
.venv/peers/tpu: .venv/peers/harness
	.venv/peers/bin/python -m pip install --quiet --editable '.[tpu]' && touch $@ \
		|| echo 'libtpu could not be installed, so the tests that need it will be skipped.' >&2
