"""Where the compiled kernels come from. The photo library stands for all, as it is the quickest to build."""

import shutil
import subprocess

import pytest

from cifar10_estimator.compat import tf
from cifar10_estimator.files import cache_dir
from cifar10_estimator.kernels import compiler, loading
from tests.helpers import PYTHON, ROOT

pytestmark = pytest.mark.skipif(compiler.PHOTOS not in loading.usable(), reason="needs x86-64 Linux with AVX2")


@pytest.fixture(scope="module")
def built():
    """The cache's own build, so that the tests compile it only once."""
    assert loading.photo_library()
    found = (compiler.find(compiler.PHOTOS, tf, folder) for folder in cache_dir().glob("kernels-*"))
    return next(filter(None, found), None) or pytest.skip("the kernels came in a wheel")


@pytest.fixture
def wheel(tmp_path, monkeypatch):
    """The folder of a wheel's libraries, with an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "WHEEL_FOLDER", str(tmp_path))
    return tmp_path


def test_a_wheels_library_needs_no_compiler(built, wheel, monkeypatch, capsys):
    shutil.copy(built, wheel)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert loading.photo_library().CutOutJpeg
    assert not capsys.readouterr().err and not (wheel / "cache").exists()


def test_a_wheel_for_another_tensorflow_is_passed_over_with_one_warning(built, wheel, monkeypatch, capsys):
    shutil.copy(built, wheel)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(tf, "__version__", "2.22.99")
    assert loading.photo_library() is None and loading.library.__wrapped__() is None
    assert capsys.readouterr().err.count("no-such-compiler is not installed") == 2


def test_a_damaged_library_in_the_cache_is_built_again(built, wheel, monkeypatch):
    (wheel / "cxx").write_text(f'for output; do :; done; cp "{built}" "$output"')
    monkeypatch.setenv("CXX", f"sh {wheel / 'cxx'}")

    def load_compiles():
        program = "from cifar10_estimator.kernels import loading; assert loading.photo_library().CutOutJpeg"
        done = subprocess.run([PYTHON, "-c", program], cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return "Compiling" in done.stderr

    assert load_compiles() and not load_compiles()
    (path,) = wheel.rglob("*.so")
    path.write_bytes(path.read_bytes()[:5000])
    assert load_compiles() and not load_compiles()


@pytest.mark.parametrize(("cap", "allows"), [("AVX2", False), ("avx2_vnni", False), ("AVX512_CORE", True), ("", True)])
def test_onednns_cap_holds_for_our_kernels(cap, allows, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    monkeypatch.setattr(loading, "_listed_features", lambda: frozenset(compiler.AVX512.features.split()))
    assert loading.usable()[0] == (compiler.AVX512 if allows else compiler.AVX2)
