"""One small sparse matrix, built in each of torch's ways, and a large one."""

import numpy as np
import scipy.sparse
import torch
from torch.utils._python_dispatch import TorchDispatchMode

INDICES = torch.tensor([[0, 0, 1, 1, 2, 2], [0, 2, 0, 1, 1, 2]])
VALUES = torch.tensor([1.5, 0.3, -0.4, 1.2, 0.6, 1.1], dtype=torch.float64)


def dense(values):
    return values.new_zeros(3, 3).index_put(tuple(INDICES), values)


def coo(values):
    return torch.sparse_coo_tensor(INDICES, values, (3, 3))


def uncoalesced(values):
    indices = torch.cat([INDICES.flip(1), INDICES], 1)
    return torch.sparse_coo_tensor(indices, torch.cat([values.flip(0) / 4, 3 * values / 4]), (3, 3))


def csr(values):
    return torch.sparse_csr_tensor(torch.tensor([0, 2, 4, 6]), INDICES[1], values, (3, 3))


BUILDERS = {
    "coo": coo,
    "uncoalesced": uncoalesced,
    "csr": csr,
    "coo to csr": lambda values: coo(values).to_sparse_csr(),
    "csc": lambda values: dense(values).to_sparse_csc(),
    "from dense": lambda values: dense(values).to_sparse(),
    "arithmetic": lambda values: (coo(values) * 0.25 + coo(0.75 * values)).t().t(),
}


def grid_laplacian(side, layout):
    """Return the values of the five-point matrix, and the function that builds it from them."""
    line = scipy.sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], (side, side))
    matrix = scipy.sparse.kronsum(line, line, format="csr")
    rows, columns = (torch.tensor(a, dtype=torch.int64) for a in (matrix.indptr, matrix.indices))
    indices = torch.tensor(np.array(matrix.nonzero()), dtype=torch.int64)

    def build(values):
        if layout == "csr":
            return torch.sparse_csr_tensor(rows, columns, values, matrix.shape)
        return torch.sparse_coo_tensor(indices, values, matrix.shape, is_coalesced=True)

    return torch.tensor(matrix.data, requires_grad=True), build


class LargestTensor(TorchDispatchMode):
    """Records the size of the largest dense tensor that any op makes."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.layout is torch.strided:
            self.size = max(self.size, result.numel())
        return result
