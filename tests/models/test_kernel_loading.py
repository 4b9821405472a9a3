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


@pytest.mark.parametrize(
    ("cap", "allows"), [("AVX512_CORE_BF16", False), ("AVX10_1_512", False), ("avx512_core_amx", True), ("ALL", True)]
)
def test_a_cap_below_amx_leaves_bfloat16s_products_to_our_kernels(cap, allows, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    monkeypatch.setattr(loading, "_listed_features", lambda: frozenset(["avx512_bf16", "amx_bf16"]))
    assert loading.processor_features() == {"avx512_bf16", *["amx_bf16"] * allows}


@pytest.mark.parametrize("name", ["ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"])
def test_bfloat16_is_refused_where_a_capped_onednn_would_abort(name, refused, monkeypatch, tmp_path):
    monkeypatch.setenv(name, "AVX2")
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "1")
    monkeypatch.setattr(loading, "_listed_features", lambda: frozenset(compiler.AVX512.features.split()))
    assert name in refused("--synthetic", "--precision=bfloat16", f"--job-dir={tmp_path}")
    # TensorFlow's own kernels take it if oneDNN is off, or if the processor itself stops at AVX2.
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    loading.check_cap_allows_bfloat16()
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "1")
    monkeypatch.setattr(loading, "_listed_features", lambda: frozenset(compiler.AVX2.features.split()))
    loading.check_cap_allows_bfloat16()
