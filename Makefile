PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNEL := asyncslice/read/kernel
PYTEST := -m pytest -n 2 --dist worksteal

.PHONY: demo test lint wheel lint-c sanitize test-clang fuzz fuzz-python aarch64 test-newest test-oldest

demo: $(VENV)/installed
	$(BIN)/asyncslice demo

test: lint
	$(BIN)/python $(PYTEST)

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# The wheel is built from the sdist. LDSHARED keeps this Python's own library path out of it.
# auditwheel refuses it if it lacks the kernel, or if that needs more than the C library.
wheel: $(VENV)/requirements
	rm -rf build/wheel dist
	LDSHARED="$(CC) -shared" $(BIN)/python -m build --no-isolation --outdir build/wheel
	$(BIN)/python -m auditwheel repair --patcher none --wheel-dir dist build/wheel/*.whl
	mv build/wheel/*.tar.gz dist

$(VENV)/requirements: requirements-dev.txt requirements-nnunet.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-deps -r requirements-nnunet.txt
	touch $@

# The old kernel goes first, or it would hide a failure to build the new one. Where Python may not
# write bytecode, every worker would compile the package again.
$(VENV)/installed: $(VENV)/requirements pyproject.toml setup.py $(wildcard $(KERNEL)/*)
	rm -f asyncslice/read/_kernel*.so
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	$(BIN)/python -m compileall -q asyncslice
	touch $@

# The C kernel. docs/contributing.md says what each of these needs.

C_FLAGS := $(shell cat $(KERNEL)/compile_flags.txt) -Werror -I$(KERNEL)
SANITIZERS := -O1 -g -DEXACT_SCRATCH -fsanitize=address,undefined,float-cast-overflow \
	-fno-sanitize-recover=all
WITHOUT_PYTHON := $(filter-out %/module.c,$(wildcard $(KERNEL)/*.c))
FUZZ_SECONDS ?= 60
FUZZ_EXAMPLES ?= 200
FUZZ_SEED ?= 0
CLANG ?= clang
ARM_CC ?= aarch64-linux-gnu-gcc

lint-c:
	clang-format --dry-run -Werror $(KERNEL)/*.[ch] tools/*.c

# Runs the kernel's tests on a copy of the package, so that the usual kernel stays in place. The
# arguments are a compiler with its flags, and variables for the tests.
define test_kernel
rm -rf build/$@ && mkdir -p build/$@ && cp -r asyncslice build/$@
$(1) -shared -fPIC -DPy_LIMITED_API=0x030B0000 $(KERNEL)/*.c -lm \
	-I"$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
	-o build/$@/asyncslice/read/_kernel.abi3.so
$(2) PYTHONPATH=build/$@ EXPECTED_KERNEL_FOLDER="$(CURDIR)/build/$@" \
	$(BIN)/python -P $(PYTEST) --capture=sys tests/read
endef

# Python itself leaks.
sanitize: $(VENV)/installed
	$(call test_kernel,gcc $(C_FLAGS) $(SANITIZERS),\
		LD_PRELOAD="$$(gcc -print-file-name=libasan.so)" ASAN_OPTIONS=detect_leaks=0)

# Fully optimised, as pip builds it: a compiler's own faults show only then.
test-clang: $(VENV)/installed
	$(call test_kernel,$(CLANG) $(C_FLAGS))

build/corpus: tools/fuzz_seeds.py | $(VENV)/installed
	rm -rf $@
	$(BIN)/python tools/fuzz_seeds.py $@

fuzz: build/corpus
	$(CLANG) $(C_FLAGS) $(SANITIZERS) -fsanitize=fuzzer -fno-sanitize-coverage=trace-cmp \
		$(WITHOUT_PYTHON) tools/fuzz_kernel.c -o build/fuzz_kernel
	cd build && ./fuzz_kernel -max_total_time=$(FUZZ_SECONDS) -max_len=32768 corpus

fuzz-python: $(VENV)/installed
	FUZZ_EXAMPLES=$(FUZZ_EXAMPLES) $(BIN)/python -m pytest --timeout=0 \
		--hypothesis-seed=$(FUZZ_SEED) tools/fuzz_dicom_masks.py tools/fuzz_tables.py \
		tools/fuzz_store.py

# The fuzzer's inputs must give the same bits here and on the oldest 64-bit Arm. Each replay names
# its vector code in its first line, and fails if that and its portable code differ.
aarch64: build/corpus
	gcc $(C_FLAGS) -DREPLAY $(WITHOUT_PYTHON) tools/fuzz_kernel.c -lm -o build/replay
	$(ARM_CC) $(C_FLAGS) -DREPLAY -static $(WITHOUT_PYTHON) tools/fuzz_kernel.c -lm \
		-o build/replay-aarch64
	build/replay build/corpus/* > build/replay.txt
	qemu-aarch64 -cpu cortex-a53 build/replay-aarch64 build/corpus/* > build/replay-aarch64.txt
	sed '1s/.*/neon/' build/replay.txt | diff - build/replay-aarch64.txt
	@echo "$$(ls build/corpus | wc -l) inputs give the same bits with NEON and portable code on Arm."

# The tests that need no torch, with the newest release of each dependency on a newer Python, and
# with the oldest that pyproject.toml allows.

NEWEST_PYTHON ?= python3.13
PYTHON_newest = $(NEWEST_PYTHON)
PYTHON_oldest = $(PYTHON)
ORACLES := tensorstore ome-zarr-models nifti-zarr scipy
# The oldest typer calls what later releases of click deprecate, and warnings fail the tests.
PINS_oldest := click==8.1.8
TESTS ?= tests

test-newest test-oldest: test-%: .venv-%/installed $(VENV)/installed
	.venv-$*/bin/python $(PYTEST) $(TESTS)

.PRECIOUS: .venv-%/installed
.venv-%/installed: pyproject.toml
	$(PYTHON_$*) -m venv .venv-$*
	.venv-$*/bin/python tools/requirements.py $* > .venv-$*/requirements.txt
	.venv-$*/bin/pip install --quiet --upgrade -r .venv-$*/requirements.txt $(PINS_$*) $(ORACLES) \
		hypothesis pytest pytest-timeout pytest-xdist setuptools
	.venv-$*/bin/pip install --quiet --no-deps --no-build-isolation --editable .
	.venv-$*/bin/python -m compileall -q asyncslice
	touch $@
