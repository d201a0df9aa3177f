"""The cache and the choice of back end. Quick tests stand in for the compiler; slow ones run it."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from gradwright import engine
from gradwright.engine import _backend, _cache, _compiler

BUILD = [sys.executable, "-m", "gradwright.engine", "build"]


@pytest.fixture
def cache(extension, tmp_path, monkeypatch):
    """An empty cache and temporary folder, and no back end chosen yet."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.setenv("GRADWRIGHT_CACHE_DIR", str(tmp_path / "a cache"))
    monkeypatch.delenv("GRADWRIGHT_ENGINE", raising=False)
    monkeypatch.setattr(_backend, "_active", None)
    return tmp_path / "a cache"


@pytest.fixture
def builds(extension, cache, monkeypatch):
    """Replace compiling by a copy of the real binary, and list the folders it was asked for."""
    folders = []

    def copy(folder):
        folders.append(folder)
        time.sleep(0.05)
        return Path(shutil.copy(extension[1], folder / "built.so"))

    monkeypatch.setattr(_compiler, "compile_extension", copy)
    return folders


def obtain():
    return _cache.obtain(_compiler.fingerprint(), _compiler.compile_extension)


def assert_works(backend):
    x = torch.tensor(3.0, requires_grad=True)
    assert engine.grad(x * x, x) == [6]
    assert engine.backend() == backend


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_four_builders_at_once_compile_once(builds):
    with ThreadPoolExecutor(4) as pool:
        binaries = set(pool.map(lambda _: obtain(), range(4)))
    assert len(binaries) == len(builds) == 1
    assert_works("native")


def test_a_killed_build_leaves_no_lock_and_no_litter(builds, cache, tmp_path):
    # Run by path, so that the child does not spend seconds on importing torch.
    script = """
import runpy, sys, time
def hang(folder):
    (folder / "half.so").write_text("half")
    time.sleep(600)
runpy.run_path(sys.argv[1])["obtain"](sys.argv[2], hang)
"""
    with subprocess.Popen(
        [sys.executable, "-c", script, _cache.__file__, _compiler.fingerprint()]
    ) as child:
        try:
            wait_for(lambda: list(cache.rglob("half.so")))
        finally:
            child.kill()
    assert_works("native")
    assert not list(cache.rglob("build-*"))


@pytest.mark.parametrize("size", [0, 5000])
def test_a_truncated_binary_is_rebuilt(builds, size):
    os.truncate(obtain(), size)
    assert_works("native")
    assert len(builds) == 2


def test_an_intact_binary_that_does_not_load_is_rebuilt(builds):
    def foreign(folder):
        (folder / "x.so").write_text("built for another system")
        return folder / "x.so"

    _cache.obtain(_compiler.fingerprint(), foreign)
    assert_works("native")


@pytest.mark.parametrize("fault", ["a file", "read-only"])
def test_an_unwritable_cache_gives_way_to_a_private_folder(builds, cache, capsys, fault):
    if fault == "a file":
        cache.touch()
    elif os.getuid() == 0:
        pytest.skip("permissions do not bind root")
    else:
        cache.mkdir(mode=0o500)
    assert_works("native")
    assert obtain().is_relative_to(tempfile.gettempdir())
    assert len(builds) == 1
    assert "cannot write to" in capsys.readouterr().err


def test_a_spare_folder_that_others_can_write_is_not_trusted(builds, cache):
    cache.touch()
    shared = Path(tempfile.gettempdir(), f"gradwright-{os.getuid()}")
    shared.mkdir()
    shared.chmod(0o777)
    assert not obtain().is_relative_to(shared)


def test_a_cached_binary_needs_no_compiler_and_no_writing(extension, cache, monkeypatch):
    folder = cache / "engine" / _compiler.fingerprint()
    folder.mkdir(parents=True)
    shutil.copy(extension[1], folder)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert_works("native")
    assert [path.name for path in folder.iterdir()] == [extension[1].name]


def test_without_a_compiler_it_warns_once_and_falls_back(cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(RuntimeWarning, match="no-such-compiler") as caught:
        assert_works("python")
    assert [warning.filename for warning in caught] == [__file__]


def test_the_environment_forces_a_back_end(cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("GRADWRIGHT_ENGINE", "native")
    with pytest.raises(RuntimeError, match=r"no C\+\+ compiler"):
        engine.backend()
    monkeypatch.setenv("GRADWRIGHT_ENGINE", "fast")
    with pytest.raises(ValueError, match="'native' or 'python', got 'fast'"):
        engine.backend()
    monkeypatch.setenv("GRADWRIGHT_ENGINE", "python")
    assert_works("python")


def test_the_key_covers_torch_flags_and_sources(tmp_path, monkeypatch):
    keys = [_compiler.fingerprint()]
    monkeypatch.setattr(_compiler, "SOURCES", shutil.copytree(_compiler.SOURCES, tmp_path / "src"))
    assert _compiler.fingerprint() == keys[0]
    for change in (
        lambda: (tmp_path / "src" / "plan.h").write_text(""),
        lambda: monkeypatch.setenv("GRADWRIGHT_CXXFLAGS", "-DCHANGED"),
        lambda: monkeypatch.setattr(torch.version, "git_version", "other"),
    ):
        change()
        keys.append(_compiler.fingerprint())
    assert len(set(keys)) == 4


def test_importing_builds_nothing_and_the_command_reports_a_missing_compiler(cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    subprocess.run([sys.executable, "-c", "import gradwright.engine"], check=True)
    assert not cache.exists()
    result = subprocess.run(BUILD, capture_output=True, text=True)
    assert result.returncode == 1
    assert "install one or set CXX" in result.stderr


@pytest.mark.slow
def test_a_compile_error_is_shown(cache, monkeypatch):
    monkeypatch.setenv("GRADWRIGHT_CXXFLAGS", "--no-such-flag")
    with pytest.warns(RuntimeWarning, match="(?s)compiling failed.*no-such-flag"):
        assert_works("python")


@pytest.mark.slow
def test_after_a_real_build_is_killed_four_processes_share_the_next(cache):
    with subprocess.Popen(BUILD, start_new_session=True) as victim:
        try:
            wait_for(lambda: list(cache.rglob("build.ninja")))
        finally:
            os.killpg(victim.pid, signal.SIGKILL)
    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(lambda _: subprocess.run(BUILD, capture_output=True, text=True), range(4))
        )
    assert [result.returncode for result in results] == [0] * 4
    assert sum("compiling the C++ extension" in result.stderr for result in results) == 1
    assert len({result.stdout for result in results}) == 1
    assert_works("native")


@pytest.mark.slow
def test_the_build_works_when_torchs_path_holds_a_space(tmp_path, monkeypatch):
    folder = tmp_path / "site packages"
    (folder / "build").mkdir(parents=True)
    (folder / "torch").symlink_to(Path(torch.__file__).parent)
    # A small stand-in for the sources, which needs torch's headers and libraries as they do.
    (folder / "module.cpp").write_text("""
#include <pybind11/pybind11.h>
namespace at { int get_num_threads(); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) { module.def("threads", at::get_num_threads); }
""")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(_compiler, "SOURCES", folder)
    binary = _compiler.compile_extension(folder / "build")
    assert "site packages/torch/include" in (folder / "build" / "build.ninja").read_text()
    assert b"libtorch_cpu" in binary.read_bytes()


def test_get_include_holds_the_headers():
    assert Path(engine.get_include(), "plan.h").is_file()


@pytest.mark.slow
def test_the_example_extension_builds_on_the_headers(tmp_path):
    script = Path(__file__).parents[2] / "docs" / "examples" / "extension.py"
    environment = {**_compiler._child_environment(), "TORCH_EXTENSIONS_DIR": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, script], env=environment, text=True)
    iterated, dense = (float(line.split()[-1]) for line in printed.splitlines())
    assert iterated == pytest.approx(dense)
