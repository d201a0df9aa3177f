"""Random constrained problems with a known solution, and the Jacobian from their KKT system."""

from typing import NamedTuple

import numpy as np


class Qp(NamedTuple):
    """min xᵀQx/2 + qᵀx with Ax = b and Gx ≤ h, built backwards from its solution."""

    Q: np.ndarray
    q: np.ndarray
    A: np.ndarray
    b: np.ndarray
    G: np.ndarray
    h: np.ndarray
    x: np.ndarray
    active: np.ndarray

    def jacobian(self):
        """Return dx by (q, b, h), side by side."""
        n, equalities = len(self.x), len(self.b)
        rows = np.vstack([self.A, self.G[self.active]])
        kkt = np.block([[self.Q, rows.T], [rows, np.zeros((len(rows),) * 2)]])
        inverse = np.linalg.inv(kkt)[:n]
        by_h = np.zeros((n, len(self.h)))
        by_h[:, self.active] = inverse[:, n + equalities :]
        return np.hstack([-inverse[:, :n], inverse[:, n : n + equalities], by_h])


def random_qp(seed, n=6, equalities=2, inequalities=5):
    """The first equality has a zero multiplier. Slacks and multipliers go down to 0.01."""
    random = np.random.default_rng(seed)
    root, x = random.standard_normal((n, n)), random.standard_normal(n)
    a, g = random.standard_normal((equalities, n)), random.standard_normal((inequalities, n))
    count = random.integers(0, min(inequalities, n - equalities) + 1)
    active = random.permutation(inequalities) < count
    margins = 10 ** random.uniform(-2, 0, inequalities)
    nu = random.standard_normal(equalities) * (np.arange(equalities) > 0)
    hessian = root @ root.T / n + np.eye(n)
    q = -hessian @ x - a.T @ nu - g.T @ (margins * active)
    return Qp(hessian, q, a, a @ x, g, g @ x + margins * ~active, x, active)


def differences(function, point, step=1e-5):
    """Return the Jacobian of a NumPy function by central differences."""
    moves = step * np.eye(len(point))
    return np.stack([(function(point + d) - function(point - d)) / (2 * step) for d in moves], -1)
