"""Time and saved memory, node by node."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ._graph import children, shapes_of
from ._shared.graph import keep_grads
from ._shared.nests import leaves
from ._shared.torch_private import results_of, saved_slots
from ._shared.undo import Undo, interruptible


@dataclass(frozen=True)
class NodeCost:
    """One row of a `Profile`.

    Attributes:
        name: The node's name, such as `MmBackward0`.
        shape: The shapes that its forward op returned, as text.
        seconds: Its fastest run.
        saved_bytes: The memory that its saved tensors keep alive. A view counts its whole storage.
    """

    name: str
    shape: str
    seconds: float
    saved_bytes: int


@dataclass(frozen=True, repr=False)
class Profile:
    """What `Plan.profile` measured. It prints as a table, slowest node first.

    Attributes:
        nodes: One entry per node that runs, from the outputs towards the inputs.
        saved_bytes: Their saved memory, counting a storage that several nodes share once.
    """

    nodes: tuple[NodeCost, ...]
    saved_bytes: int

    @property
    def seconds(self) -> float:
        """The sum of the nodes' times."""
        return sum(node.seconds for node in self.nodes)

    def __repr__(self) -> str:
        total = NodeCost("total", "", self.seconds, self.saved_bytes)
        table = [("node", "shape", "time (us)", "share", "saved bytes")]
        for row in (*sorted(self.nodes, key=lambda node: -node.seconds), total):
            share = row.seconds / total.seconds if total.seconds else 0
            cost = (f"{row.seconds * 1e6:.1f}", f"{share:.0%}", f"{row.saved_bytes:,}")
            table.append((row.name, row.shape, *cost))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join(
            "  ".join(map("{:{}{}}".format, cells, "<<>>>", widths)) for cells in table
        )


class _Stopwatch:
    def __init__(self, node: Node) -> None:
        devices = {result.device for result in results_of(node)}
        self._accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
        self._started = 0.0
        self.fastest = math.inf

    def start(self, *_: object) -> None:
        for device in self._accelerators:
            torch.accelerator.synchronize(device)
        self._started = time.perf_counter()

    def stop(self, *_: object) -> None:
        for device in self._accelerators:
            torch.accelerator.synchronize(device)
        self.fastest = min(self.fastest, time.perf_counter() - self._started)


def _blocks(tensor: Tensor) -> dict[int, int]:
    """The size in bytes of each block of memory behind `tensor`, by address."""
    if tensor.layout == torch.sparse_coo:
        coalesced = tensor.detach().coalesce()
        return {id(tensor): coalesced.indices().nbytes + coalesced.values().nbytes}
    try:
        storage = tensor.untyped_storage()
        return {storage.data_ptr() or id(tensor): storage.nbytes()}
    except RuntimeError:  # Other layouts and wrapper subclasses hide their storage.
        return {id(tensor): tensor.numel() * tensor.element_size()}


def _saved_tensors(node: Node) -> list[Tensor]:
    """The tensors that `node` holds, as packed: reading them recomputes and copies nothing."""
    packed = leaves([slot.data for slot in saved_slots(node)])
    return [item for item in packed if isinstance(item, Tensor)]


@interruptible
def measure(nodes: Sequence[Node], run: Callable[[], object], repeats: int) -> Profile:
    planned = set(nodes)
    stopwatches = {node: _Stopwatch(node) for node in nodes if planned.intersection(children(node))}
    with Undo() as undo:
        keep_grads(undo, lambda tensor: tensor.retains_grad)
        for node, stopwatch in stopwatches.items():
            undo.hook(node.register_prehook, stopwatch.start)
            undo.hook(node.register_hook, stopwatch.stop)
        for _ in range(repeats):
            run()

    # All tensors stay alive until the end, so that their addresses are distinct.
    saved = {node: _saved_tensors(node) for node in stopwatches}
    all_blocks: dict[int, int] = {}
    costs = []
    for node, stopwatch in stopwatches.items():
        blocks = {key: size for tensor in saved[node] for key, size in _blocks(tensor).items()}
        all_blocks |= blocks
        costs.append(
            NodeCost(node.name(), shapes_of(node), stopwatch.fastest, sum(blocks.values()))
        )
    return Profile(tuple(costs), sum(all_blocks.values()))
