"""`project`: a short vector for each row of the Jacobian."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from numbers import Integral

import torch
from torch import Tensor

from .._compute.core import Differentiation, Method
from .._compute.streamed import visit_rows
from .._graph.passes import Request, differentiating
from .._linalg.matrix import Jacobian
from .._linalg.memory import require_bytes
from .._linalg.precision import at_least_float32
from .._linalg.rows import Rows
from .._linalg.sketch import Sketch
from .._shared import torch_private as private
from .._shared.undo import interruptible
from . import arguments
from .gramians import problem


@interruptible
def project(
    outputs: Sequence[Tensor] | Tensor,
    inputs: arguments.Tensors | None = None,
    *,
    dim: int,
    seed: int = 0,
    method: Method = "auto",
) -> Tensor:
    """Return a random projection P of the Jacobian's rows, `[m, dim]`. The graph is kept.

    `P Pᵀ` estimates `J Jᵀ` without bias. The map depends on `dim`, `seed` and the shapes and order
    of `inputs` alone, so projections from different batches and processes can be compared. The
    result has the inputs' dtype, or float32 if that is narrower.

    Args:
        outputs: What to differentiate. Each element is one of the m rows, in order.
        inputs: By default the graph's `nn.Parameter` leaves, in the order of their first use. Pass
            the model if batches may differ in the parameters that they use.
        dim: The length of each projected row.
        seed: Chooses the map.
        method: `"loop"` forces the reference: one backward pass for each row.
    """
    request, objectives = problem(outputs, "outputs", inputs, method)
    projection = Projection(
        Jacobian(objectives.count, request.inputs, {}), ranks(request), dim, seed
    )
    with differentiating(request):
        work = Differentiation(request, objectives, method)
        visit_rows(work, projection.add, projection.total.zero_)
    return projection.total


def ranks_in_order(inputs: Sequence[Tensor]) -> list[int]:
    """Return for each input how many of its shape come before it. That and the shape name it."""
    counters: dict[torch.Size, Iterator[int]] = defaultdict(itertools.count)
    return [next(counters[tensor.shape]) for tensor in inputs]


def ranks(request: Request) -> list[int]:
    graph, order = request.graph, list(range(len(request.inputs)))

    def first_use(at: int) -> tuple[int, int]:
        edge = graph.edge_of(request.inputs[at])
        uses = graph.structure.consumers[edge[0]] if edge else []
        return min(((private.sequence_number(graph.node(n)), s) for n, s in uses), default=(0, 0))

    if request.all_parameters:  # The graph's own order changes with the way a loss is put together.
        order.sort(key=first_use)
    found = dict(zip(order, ranks_in_order([request.inputs[at] for at in order]), strict=True))
    return [found[at] for at in range(len(order))]


class Projection:
    """The sum of the images of some blocks of rows, in `total`."""

    def __init__(self, like: Jacobian, ranks: Sequence[int], dim: int, seed: int) -> None:
        for name, value in (("dim", dim), ("seed", seed)):
            if isinstance(value, bool) or not isinstance(value, Integral):
                raise TypeError(f"`{name}` must be an integer, but is {value!r}.")
        if not 0 < dim <= 2**24:
            raise ValueError(f"`dim` must be from 1 to 2**24, but is {dim}.")
        dtype, what = at_least_float32(like.dtype), f"A projection of {like.m:,} × {dim:,}"
        require_bytes(like.m * dim * dtype.itemsize, like.device, what, "Use a smaller `dim`.")
        self.total = torch.zeros(like.m, dim, dtype=dtype, device=like.device)
        self._inputs, self._ranks, self._dim, self._seed = like.inputs, ranks, int(dim), int(seed)

    def add(self, at: int, chosen: slice, rows: Rows) -> None:
        if (tensor := self._inputs[at]).numel():
            label = f"{self._seed} {tuple(tensor.shape)} {self._ranks[at]}"
            Sketch(tensor, self._dim, label).add(self.total[chosen], rows)
