"""Poisson's equation on the unit square: a large system with an exact solver."""

import numpy as np
import scipy.fft
import scipy.sparse.linalg
import torch


def laplacian(u):
    padded = torch.nn.functional.pad(u, (1, 1, 1, 1))
    neighbours = padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2]
    return (4 * u - neighbours) * (len(u) + 1) ** 2


def poisson(source):
    n = len(source)
    modes = (2 - 2 * np.cos(np.pi * np.arange(1, n + 1) / (n + 1))) * (n + 1) ** 2
    return scipy.fft.idstn(scipy.fft.dstn(source, 1) / (modes[:, None] + modes), 1)


def poisson_inverse(u, source):
    apply = lambda v: poisson(v.reshape(u.shape)).ravel()  # noqa: E731
    return scipy.sparse.linalg.LinearOperator((u.size, u.size), apply, apply, dtype=float)
