"""Time and saved memory, node by node."""

import gc
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from ._graph import children, shapes_of
from ._torch_private import forward_results, saved_tensors, unobserved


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
        devices = {result.device for result in forward_results(node)}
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


def _time(stopwatches: dict[Node, _Stopwatch], run: Callable[[], object], repeats: int) -> None:
    """Run with a stopwatch on each node. Even after Ctrl-C, leave no hook and no new `.grad`."""
    handles: list[RemovableHandle] = []
    # No node lists the tensors that called `retain_grad`.
    tensors = (item for item in gc.get_objects() if issubclass(type(item), Tensor))
    retained: list[tuple[Tensor, Tensor | None]] = []
    unobserved(lambda: retained.extend((t, t.grad) for t in tensors if t.retains_grad))

    def revert() -> None:
        for handle in handles:
            handle.remove()
        for tensor, gradient in retained:
            tensor.grad = gradient

    try:
        try:
            for node, stopwatch in stopwatches.items():
                # `map` leaves no bytecode, and so no interrupt, between registering and recording.
                handles.extend(map(node.register_prehook, [stopwatch.start]))
                handles.extend(map(node.register_hook, [stopwatch.stop]))
            for _ in range(repeats):
                run()
        finally:
            revert()
    finally:
        revert()  # The interrupt may have come during the first attempt.


def measure(nodes: Sequence[Node], run: Callable[[], object], repeats: int) -> Profile:
    planned = set(nodes)
    stopwatches = {node: _Stopwatch(node) for node in nodes if planned.intersection(children(node))}
    _time(stopwatches, run, repeats)

    # All tensors stay alive until the end, so that their addresses are distinct.
    saved = {node: saved_tensors(node) for node in stopwatches}
    all_blocks: dict[int, int] = {}
    costs = []
    for node, stopwatch in stopwatches.items():
        blocks = {key: size for tensor in saved[node] for key, size in _blocks(tensor).items()}
        all_blocks |= blocks
        costs.append(
            NodeCost(node.name(), shapes_of(node), stopwatch.fastest, sum(blocks.values()))
        )
    return Profile(tuple(costs), sum(all_blocks.values()))
