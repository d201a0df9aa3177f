"""Keep compiled binaries on disk, safe against crashes, races and damage.

A binary is named after its own checksum and appears by one rename, so readers need no lock and a
damaged file is never loaded. Builders take an OS lock, which dies with its process.
"""

import atexit
import contextlib
import hashlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout


def _checksum(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:32]


def _find(folder: Path) -> Path | None:
    with contextlib.suppress(OSError):
        for binary in folder.glob("*.so"):
            with contextlib.suppress(OSError):
                if _checksum(binary) == binary.stem:
                    return binary
    return None


def _configured_root() -> Path:
    if chosen := os.environ.get("GRADWRIGHT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(user_cache, "gradwright").absolute()


def _spare_root() -> Path:
    """A folder that only this user can write, since code is loaded from it."""
    with contextlib.suppress(OSError, AttributeError):  # Windows has no getuid.
        root = Path(tempfile.gettempdir(), f"gradwright-{os.getuid()}")
        root.mkdir(mode=0o700, exist_ok=True)
        status = root.lstat()
        if status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | 0o700:
            return root
    root = Path(tempfile.mkdtemp(prefix="gradwright-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    return root


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _obtain_in(folder: Path, build: Callable[[Path], Path], reject: Path | None) -> Path:
    if (binary := _find(folder)) and binary != reject:
        return binary
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        print("gradwright.engine: waiting for another process to compile", file=sys.stderr)
        lock.acquire()
    try:
        if (binary := _find(folder)) and binary != reject:
            return binary
        # Under the lock, whatever is here was damaged or left by a killed build.
        for leftover in [*folder.glob("*.so"), *folder.glob("build-*")]:
            _remove(leftover)
        with tempfile.TemporaryDirectory(prefix="build-", dir=folder) as scratch:
            built = build(Path(scratch))
            return built.replace(folder / f"{_checksum(built)}.so")
    finally:
        lock.release()


def look_up(key: str) -> Path | None:
    """Return the binary cached under `key`, if there is one. Nothing is written."""
    return _find(_configured_root() / "engine" / key)


def obtain(key: str, build: Callable[[Path], Path], *, reject: Path | None = None) -> Path:
    """Return the binary cached under `key`, calling `build(empty_folder)` if there is none.

    `reject` names a cached binary that turned out not to load, and is to be replaced.
    """
    root = _configured_root()
    try:
        return _obtain_in(root / "engine" / key, build, reject)
    except OSError as error:
        spare = _spare_root()
        print(
            f"gradwright.engine: cannot write to {root} ({error}); using {spare}", file=sys.stderr
        )
        return _obtain_in(spare / "engine" / key, build, reject)
