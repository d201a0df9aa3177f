"""UPGrad."""

import torch
from torch import Tensor

from ._base import GramianAggregator


class UPGrad(GramianAggregator):
    """The mean of the rows' projections onto their dual cone, which conflicts with no row."""

    def solve(self, gramian: Tensor) -> Tensor:
        m = len(gramian)
        eye = torch.eye(m, dtype=gramian.dtype)
        matrix = gramian / gramian.trace().clamp_min(1e-300) + 1e-4 * eye
        free = matrix < 0
        for _ in range(10 * m):
            system = torch.where(free[:, :, None] & free[:, None], matrix, eye)
            excess = torch.linalg.solve(system, -matrix * free)
            wrong = torch.where(free, excess, (excess + eye) @ matrix) < -1e-14
            if not wrong.any():
                return (excess + eye).mean(0)
            free ^= wrong
        raise RuntimeError("UPGrad's quadratic programs did not converge.")
