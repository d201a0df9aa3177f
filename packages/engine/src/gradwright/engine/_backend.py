"""Choose, at first use, between the compiled extension and its Python stand-in."""

import contextlib
import functools
import importlib.util
import os
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Protocol, cast

from torch import Tensor

from . import _compiler, _fallback


class PlanRunner(Protocol):
    def obstacle(self) -> str | None: ...

    def vjp(
        self, cotangents: Sequence[Tensor | None], create_graph: bool, /
    ) -> list[Tensor | None]: ...

    def vjp_of(self, output: int, cotangent: Tensor, /) -> list[Tensor | None]: ...

    def jacobian(self) -> list[Tensor | None]: ...

    def elements_per_row(self) -> int | None: ...


class Backend(Protocol):
    """What csrc/module.cpp and _fallback.py both provide. Arguments are already checked."""

    def grad(
        self,
        y: Tensor,
        inputs: Sequence[Tensor],
        keep_graph: bool,
        create_graph: bool,
        accumulate_grad: bool,
        /,
    ) -> list[Tensor | None]: ...

    def make_independent(self, tensor: Tensor, requires_grad: bool, /) -> Tensor: ...

    def drop_variable(self, tensor: Tensor, /) -> Tensor: ...

    def make_plan(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], /) -> PlanRunner: ...


_active: Backend | None = None
_choosing = threading.Lock()


@functools.cache
def _import(binary: Path) -> Backend:
    spec = importlib.util.spec_from_file_location(_compiler.MODULE_NAME, binary)
    if spec is None or spec.loader is None:
        raise ImportError(f"{binary} is not an extension module")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return cast(Backend, module)


def load_native() -> tuple[Backend, Path]:
    """Import the extension, compiling it if the cache has none. Raises `BuildError`."""
    from . import _cache  # filelock takes a while to import.

    try:
        key = _compiler.fingerprint()
        binary = _cache.obtain(key, _compiler.compile_extension)
        try:
            return _import(binary), binary
        except ImportError:
            # Intact, but built on a machine with other system libraries.
            binary = _cache.obtain(key, _compiler.compile_extension, reject=binary)
            return _import(binary), binary
    except (ImportError, OSError) as error:
        raise _compiler.BuildError(f"the extension could not be set up: {error}") from error


def active() -> Backend:
    global _active
    if _active is not None:
        return _active
    with _choosing:
        if _active is not None:
            return _active
        choice = os.environ.get("GRADWRIGHT_ENGINE", "")
        if choice not in ("", "native", "python"):
            raise ValueError(f"GRADWRIGHT_ENGINE must be 'native' or 'python', got {choice!r}")
        try:
            _active = _fallback if choice == "python" else load_native()[0]
        except _compiler.BuildError as error:
            if choice == "native":
                raise
            _active = _fallback
            warnings.warn(
                "gradwright.engine is using torch.autograd, with the same results but no speed-up "
                f"(GRADWRIGHT_ENGINE=python silences this), because {error}",
                RuntimeWarning,
                stacklevel=3,
            )
        return _active


def already_built() -> Backend | None:
    """Return the back end in use, or else the extension if the cache has it. Never compiles."""
    if _active is not None or os.environ.get("GRADWRIGHT_ENGINE") == "python":
        return _active
    return _cached_extension()


@functools.cache
def _cached_extension() -> Backend | None:
    from . import _cache

    with contextlib.suppress(ImportError, OSError, _compiler.BuildError):
        if binary := _cache.look_up(_compiler.fingerprint()):
            return _import(binary)
    return None


def backend() -> Literal["native", "python"]:
    """Say which back end serves this process, compiling the extension if need be.

    It is `"native"` unless the extension cannot be built. The environment variable
    `GRADWRIGHT_ENGINE`, read at first use, forces `native` or `python`.

    Raises:
        RuntimeError: If `native` is forced and the extension cannot be built.
    """
    return "python" if active() is _fallback else "native"
