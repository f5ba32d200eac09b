"""The choice between the compiled kernels and their twins, and builds with a sanitizer and with no compiler."""

import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT, run_script

KIND = "from tensorgen import kernels; print(kernels.KIND)"


def built_copy(folder, **variables):
    """A copy of the source in which the kernels are built anew, and the environment that imports it."""
    for name in "tensorgen", "workers":
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so"))
    for name in "setup.py", "setup.cfg", "README.md":
        shutil.copy(ROOT / name, folder)
    command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(command, cwd=folder, env=os.environ | variables, check=True, capture_output=True)
    return os.environ | {"PYTHONPATH": str(folder), "TENSORGEN_KERNELS": ""}


def run_tests(environment, *arguments):
    """Run some of these tests in a new process, and give what that printed."""
    command = [sys.executable, "-P", "-m", "pytest", "--quiet", "-p", "no:cacheprovider", *arguments]
    if sys.version_info < (3, 11):
        pytest.skip("This Python would import the checkout, since it has no -P.")
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.skipif(not shutil.which(os.environ.get("CC", "cc")), reason="It needs a C compiler.")
def test_the_kernels_have_been_compiled(tmp_path):
    """An install succeeds even if they do not compile, so this is where a mistake in them shows."""
    found = run_script(tmp_path, KIND, {"TENSORGEN_KERNELS": ""})[0]
    assert found == "compiled\n", "For the compiler's errors, run: python setup.py build_ext --inplace"


def test_the_variable_chooses_the_twins_and_a_wrong_value_is_refused(tmp_path):
    assert run_script(tmp_path, KIND, {"TENSORGEN_KERNELS": "numpy"})[0] == "numpy\n"
    with pytest.raises(AssertionError, match="must be 'numpy' or 'compiled', not 'fast'"):
        run_script(tmp_path, KIND, {"TENSORGEN_KERNELS": "fast"})


@pytest.mark.slow
def test_the_twins_give_the_released_streams():
    environment = os.environ | {"TENSORGEN_KERNELS": "numpy"}
    assert "passed" in run_tests(environment, "tests/pins/test_pins.py", "-k", "has_its_released_ids")


def test_a_build_with_no_compiler_succeeds_without_the_kernels(tmp_path):
    built_copy(tmp_path, CC=str(tmp_path / "no compiler"))
    assert not list(tmp_path.rglob("*.so"))


@pytest.mark.slow
def test_the_kernels_pass_their_tests_under_address_sanitizer(tmp_path):
    found = subprocess.getoutput("gcc -print-file-name=libasan.so")
    if not os.path.isfile(found):
        pytest.skip("It needs GCC with AddressSanitizer.")
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    environment = built_copy(tmp_path, CC="gcc", CFLAGS=flags, LDFLAGS=flags)
    (library,) = (tmp_path / "tensorgen").rglob("*.so")
    assert b"__asan_report" in library.read_bytes()
    environment |= {"LD_PRELOAD": found, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    where = [sys.executable, "-c", "import tensorgen.kernels._compiled as module; print(module.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, env=environment, text=True).strip() == str(library)
    assert "skipped" not in run_tests(environment, "tests/kernels/test_kernels.py")
