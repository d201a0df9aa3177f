"""Compile the C++ sources against the installed torch."""

import hashlib
import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

MODULE_NAME = "_gradwright_engine"
SOURCES = Path(__file__).parent / "csrc"

# torch's builder needs ninja on PATH, keeps global state and imports what it built. In a child
# process none of that touches the caller, and a binary that cannot load never reaches the cache.
# The builder does not quote the folder of torch's libraries, so it gets a link without spaces.
_CHILD = """
import json, os, sys
from torch.utils import cpp_extension
os.symlink(cpp_extension.TORCH_LIB_PATH, "torch-lib")
cpp_extension.TORCH_LIB_PATH = "torch-lib"
print(cpp_extension.load(**json.loads(sys.argv[1])).__file__)
"""


class BuildError(RuntimeError):
    """The extension could not be compiled or loaded."""


def get_include() -> str:
    """Return the folder of the engine's C++ headers, for the include path of your own extension."""
    return str(SOURCES)


def _extra_flags() -> list[str]:
    flags = os.environ.get("GRADWRIGHT_CXXFLAGS", "")
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise BuildError(f"cannot split GRADWRIGHT_CXXFLAGS={flags!r}: {error}") from None


def _compile_flags() -> list[str]:
    return ["-std=c++20", "-O2", "-DNDEBUG", "-fvisibility=hidden", *_extra_flags()]


def fingerprint() -> str:
    """Name the binary by all that it depends on, except the compiler, which may be gone."""
    libraries = sorted((Path(torch.__file__).parent / "lib").glob("*torch*"))
    facts = [
        torch.__version__,
        torch.version.git_version,
        # Two builds of one commit, say for CPU and for CUDA, differ in their libraries.
        [(library.name, library.stat().st_size) for library in libraries],
        sysconfig.get_config_var("EXT_SUFFIX"),
        platform.libc_ver(),
        _compile_flags(),
        [(source.name, source.read_bytes()) for source in sorted(SOURCES.glob("*.[ch]*"))],
    ]
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    return f"torch{torch.__version__}-{sys.implementation.cache_tag}-{digest}"


def _child_environment() -> dict[str, str]:
    search_path = [os.environ.get("PATH", os.defpath)]
    try:
        import ninja
    except ImportError:
        pass  # The system may have one.
    else:
        search_path.insert(0, ninja.BIN_DIR)  # The virtual environment need not be activated.
    return {
        **os.environ,
        "CXX": _find_compiler(),
        "PATH": os.pathsep.join(search_path),
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
    }


def _find_compiler() -> str:
    if sys.platform == "win32":
        raise BuildError("the extension builds on Linux and macOS only")
    chosen = os.environ.get("CXX", "").strip()
    candidates = [chosen] if chosen else ["c++", "g++", "clang++"]
    for candidate in candidates:
        if shutil.which(candidate.split()[0]):
            return candidate
    raise BuildError(
        f"no C++ compiler was found (tried {', '.join(candidates)}); install one or set CXX"
    )


def compile_extension(folder: Path) -> Path:
    """Build in the empty `folder` and return the binary's path."""
    environment = _child_environment()
    print(
        f"gradwright.engine: compiling the C++ extension for torch {torch.__version__} "
        "(once; about a minute)",
        file=sys.stderr,
        flush=True,
    )
    options = {
        "name": MODULE_NAME,
        "sources": [str(SOURCES / "module.cpp")],
        "extra_cflags": [shlex.quote(flag) for flag in _compile_flags()],
        "extra_ldflags": [shlex.quote(flag) for flag in _extra_flags()],
        "build_directory": str(folder),
    }
    child = subprocess.run(
        [sys.executable, "-c", _CHILD, json.dumps(options)],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if child.returncode != 0:
        log = "\n".join(child.stderr.splitlines()[-40:])
        raise BuildError(f"compiling failed with exit status {child.returncode}:\n{log}")
    return Path(child.stdout.splitlines()[-1])
