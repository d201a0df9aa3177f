"""Adding up `J Jᵀ` or its diagonal, a few inputs at a time, in the precision that it needs."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .precision import at_least_float32
from .products import SMALL_GRAMIAN, mirror_lower_triangle
from .rows import Rows

# In float32, squares below the first have lost digits to underflow if they are the largest of a
# Gramian, and below the second wherever they stand.
_SMALLEST_LARGEST, _SMALLEST = 1e-24, 1e-30
# A squared norm this many times smaller than the sum of its terms' squares has lost two digits.
_CANCELLATION = 100


class Arithmetic(NamedTuple):
    """The dtype of the products, and whether a row's terms cancel, so must be added first."""

    dtype: torch.dtype
    cancels: bool = False


class InnerProducts:
    """A sum over blocks of columns: of the Gramian in `dtype`, or of its diagonal if that is None.

    `add` never waits for an accelerator. `better_arithmetic` does, once, to tell whether the sum
    has kept its digits.
    """

    def __init__(
        self,
        m: int,
        device: torch.device,
        dtype: torch.dtype | None,
        arithmetic: Arithmetic,
        *,
        to_host: bool = False,
    ) -> None:
        """With `to_host`, that one wait also brings the result to the CPU."""
        self.arithmetic, self._dtype, self._to_host = arithmetic, dtype, to_host
        self._device = device
        self._term_squares = torch.zeros(m, dtype=torch.float64, device=device)
        if dtype is None:
            self._total = self._squares = torch.zeros_like(self._term_squares)
        else:
            small = m <= SMALL_GRAMIAN
            sums = torch.float64 if small else torch.promote_types(dtype, arithmetic.dtype)
            self._total = torch.zeros(m, m, dtype=sums, device=device)
            self._squares = self._total.diagonal()
        self._nonzero: Tensor | None = None  # the rows that have an entry in a block that is gone
        self._kept: list[Rows] = []

    def add(self, blocks: Iterable[Rows], *, kept: bool = False) -> None:
        """Add some blocks. `kept` says that they stay alive anyway."""
        dtype, cancels = self.arithmetic
        term_squares, blocks = None if cancels else self._term_squares, list(blocks)
        for block in blocks:
            if self._dtype is None:
                self._total += block.squared_norms(dtype, term_squares).to(self._total.device)
            else:
                block.add_gramian(self._total, dtype, term_squares)
        if kept:
            self._kept += blocks
        elif dtype != torch.float64 and (not self._total.is_cpu or self._faint().any()):
            self._note_nonzero(blocks)

    def add_squares(self, rows: slice, squares: Tensor) -> None:
        """Add to some of the diagonal what has been summed with care elsewhere."""
        self._squares[rows] += squares.to(self._squares.device)

    def _faint(self) -> Tensor:
        return self._squares.abs() < _SMALLEST

    def _note_nonzero(self, blocks: Iterable[Rows]) -> None:
        for block in blocks:
            found = block.nonzero().to(self._device)
            self._nonzero = found if self._nonzero is None else self._nonzero | found

    def better_arithmetic(self) -> Arithmetic | None:
        """Return how to take the sum again if it has lost digits, and otherwise None."""
        dtype, cancels = self.arithmetic
        if self._to_host and not self._total.is_cpu:
            parts = self._total.flatten(), self._term_squares.to(self._total.dtype)
            total, self._term_squares = torch.cat(parts).cpu().split(list(map(len, parts)))
            self._total = total.view(self._total.shape)
            self._squares = self._total if self._dtype is None else self._total.diagonal()
        if cancels or not len(self._squares):
            return None
        squares, term_squares = torch.stack([self._squares, self._term_squares]).tolist()
        if dtype != torch.float64 and not self._is_in_range(list(map(abs, squares))):
            return Arithmetic(torch.float64)
        # Finite differences and pairwise losses make rows far shorter than their terms.
        cancels = any(a > _CANCELLATION * b for a, b in zip(term_squares, squares, strict=True))
        return Arithmetic(dtype, True) if cancels else None

    def _is_in_range(self, squares: list[float]) -> bool:
        """Tell whether float32 held these squared norms. A zero may be true, or an underflow."""
        if not math.isfinite(sum(squares)) or 0 < max(squares) <= _SMALLEST_LARGEST:
            return False
        if not (faint := [row for row, square in enumerate(squares) if square < _SMALLEST]):
            return True
        self._note_nonzero(self._kept)
        return self._nonzero is None or not self._nonzero.cpu()[faint].any()

    def result(self) -> Tensor:
        if self._dtype is None:
            return self._total.clamp_min(0)
        return mirror_lower_triangle(self._total).to(self._dtype)


def with_care(dtype: torch.dtype, attempt: Callable[[Arithmetic], InnerProducts]) -> InnerProducts:
    """Add up rows of `dtype` the fast way, and again for as long as that has lost digits."""
    products = attempt(Arithmetic(at_least_float32(dtype)))
    while (better := products.better_arithmetic()) is not None:
        del products  # to make room for the next
        products = attempt(better)
    return products
