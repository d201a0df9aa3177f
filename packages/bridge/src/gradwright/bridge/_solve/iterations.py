"""Conjugate gradients and BiCGSTAB, with the arguments of SciPy's.

SciPy's take their inner products from BLAS, whose threads then spin while torch's threads compute
the next product with the matrix. That makes a solve up to ten times slower. These call no BLAS.
The caller checks the true residual, so a breakdown only has to end the loop.
"""

from typing import Any

import numpy as np

from .._data.arrays import Array


def dot(a: Array, b: Array) -> np.float64:
    return np.float64(np.einsum("i,i", a.ravel(), b.ravel()))


def cg(A: Any, b: Array, *, maxiter: int, rtol: float, M: Any) -> tuple[Array, None]:
    x, rest, goal = np.zeros_like(b), b.copy(), rtol**2 * dot(b, b)
    direction, before = np.zeros_like(b), np.float64(1)
    for _ in range(maxiter):
        if not dot(rest, rest) > goal:
            break
        eased = rest if M is None else M.matvec(rest)
        size = dot(rest, eased)
        direction, before = eased + size / before * direction, size
        image = A.matvec(direction)
        if not np.isfinite(length := size / dot(direction, image)):
            break
        x += length * direction
        rest -= length * image
    return x, None


def bicgstab(A: Any, b: Array, *, maxiter: int, rtol: float, M: Any) -> tuple[Array, None]:
    x, rest, goal = np.zeros_like(b), b.copy(), rtol**2 * dot(b, b)
    direction, size = b.copy(), dot(b, b)
    for _ in range(maxiter):
        step = direction if M is None else M.matvec(direction)
        image = A.matvec(step)
        if not np.isfinite(length := size / dot(b, image)):
            break
        x += length * step
        rest -= length * image
        if not dot(rest, rest) > goal:
            break
        step = rest if M is None else M.matvec(rest)
        second = A.matvec(step)
        if not np.isfinite(weight := dot(second, rest) / dot(second, second)):
            break
        x += weight * step
        rest -= weight * second
        before, size = size, dot(b, rest)
        if not (dot(rest, rest) > goal and size and weight):
            break
        direction = rest + size / before * length / weight * (direction - weight * image)
    return x, None
