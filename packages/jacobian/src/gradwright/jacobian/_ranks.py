"""Making sure that the ranks of a job agree before they exchange any rows."""

import contextlib
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from . import _torch_private as private
from ._graph import Graph

RowMode = Literal["shared", "sharded"]


@dataclass
class Declaration:
    """What one rank is about to do.

    Attributes:
        settings: What must be equal on all ranks, by the name an error should give it.
        structure: A digest of the graph, where that is all that tells two inputs apart.
        heads: Digests of task parameters that are taken to exist on this rank alone.
        reports: Whether it wants the Gramian, whatever the aggregator needs.
    """

    m: int = 0
    settings: dict[str, object] = field(default_factory=dict)
    structure: str | None = None
    heads: frozenset[str] = frozenset()
    reports: bool = False
    error: str | None = None

    def describe(self, name: str, tensors: Sequence[Tensor]) -> None:
        self.settings[f"the shapes and dtypes of `{name}`"] = _digest(
            [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
        )

    def describe_found(self, name: str, tensors: Sequence[Tensor], graph: Graph) -> None:
        """For tensors found in the graph, which may come in another order on another rank."""
        values = [checksum(tensor) for tensor in tensors]
        self.settings[f"the default `{name}`; pass them explicitly, in one order"] = _digest(values)
        if len(set(values)) < len(values):
            index = {node: at for at, node in enumerate(graph.names)}
            wiring = [[edge and index[edge[0]] for edge in graph.inputs[node]] for node in index]
            self.structure = _digest([list(graph.names.values()), wiring])


class Ranks:
    """A process group, and how its ranks' rows make up the Jacobian.

    Attributes:
        counts: Each rank's number of rows, once they have agreed.
        reporting: Whether any of them wants the Gramian.
    """

    def __init__(self, group: "dist.ProcessGroup", mode: RowMode) -> None:
        self.group, self.mode = group, mode
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.counts: list[int] = []
        self.reporting = False

    @contextlib.contextmanager
    def agreement(self) -> Iterator[Declaration]:
        """Run the local part of a step. If it fails anywhere, or ranks differ, all of them raise."""
        ours = Declaration(settings={"`rows`": self.mode})
        try:
            yield ours
        except Exception as error:
            self._gather(Declaration(error=f"{type(error).__name__}: {error}"))
            raise
        everyone = self._gather(ours)
        for rank, theirs in enumerate(everyone):
            if theirs.error is not None:
                raise RuntimeError(f"Rank {rank} failed, so no rank took this step. {theirs.error}")
        for name in everyone[0].settings:
            if len(set(values := [theirs.settings.get(name) for theirs in everyone])) > 1:
                raise RuntimeError(f"The ranks must agree, but have {values} for {name}.")
        if len({theirs.structure for theirs in everyone}) > 1:
            raise RuntimeError(
                "The ranks have different graphs, and parameters with equal values that cannot be "
                "matched up. Pass the parameters explicitly, in the same order on every rank."
            )
        if any(n > 1 for n in Counter(h for theirs in everyone for h in theirs.heads).values()):
            raise RuntimeError(
                'With rows="sharded" a task\'s parameters belong to its rank, but several ranks have '
                "equal ones. List copies that must stay equal in `replicated_params`, or pass "
                "`replicated_params=()` if they are equal by coincidence."
            )
        self.counts = [theirs.m for theirs in everyone]
        self.reporting = any(theirs.reports for theirs in everyone)
        if not any(self.counts):
            raise ValueError("There must be at least one objective, but no rank has any.")
        if self.mode == "shared" and len(set(self.counts)) > 1:
            raise RuntimeError(
                f'With rows="shared" all ranks must have the same number of objectives, but they '
                f'have {self.counts}. Use rows="sharded" if each rank owns different ones.'
            )

    def _gather(self, ours: Declaration) -> list[Declaration]:
        everyone = [ours] * self.size
        dist.all_gather_object(everyone, ours, group=self.group)
        return everyone


def ranks_of(group: "dist.ProcessGroup | None", rows: RowMode | None, local: bool) -> Ranks | None:
    """Check the three options that place a call in a job; None means this process alone."""
    if group is None:
        if rows is not None:
            raise ValueError(f"`rows` needs a `group`, but rows={rows!r} came without one.")
        if (
            not local
            and dist.is_available()
            and dist.is_initialized()
            and dist.get_world_size() > 1
        ):
            raise RuntimeError(
                "This job has several ranks, and Jacobian descent bypasses DDP, so their replicas "
                "would drift apart. Pass `group=torch.distributed.group.WORLD` with `rows=`, or "
                "`local=True` to aggregate this rank's objectives alone."
            )
        return None
    if local:
        raise ValueError("`group` and `local=True` exclude each other, but both were given.")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"`group` must be a process group that this rank is in, but is {group!r}.")
    if rows not in ("shared", "sharded"):
        raise ValueError(f'With a `group`, `rows` must be "shared" or "sharded", but is {rows!r}.')
    return Ranks(group, rows)


def agreement(ranks: Ranks | None) -> contextlib.AbstractContextManager[Declaration]:
    return contextlib.nullcontext(Declaration()) if ranks is None else ranks.agreement()


def refuse_collective_backward(graph: Graph) -> None:
    if graph.contains(private.SYNC_BATCH_NORM):
        raise RuntimeError(
            "SyncBatchNorm is not supported with a `group`: its backward mixes the ranks' rows. Use "
            "another normalisation, or put it in eval mode."
        )


def checksum(tensor: Tensor) -> str:
    """Digest the shape and a few hundred evenly spaced values: equal for replicas."""
    flat = tensor.detach().reshape(-1)
    return _digest([tuple(tensor.shape), flat[:: max(1, len(flat) // 256)].tolist()])


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


@contextlib.contextmanager
def first_ranks_randomness(ranks: Ranks, device: torch.device) -> Iterator[None]:
    """Let every rank draw what the group's first rank draws. Only that rank's generator advances."""
    own = torch.get_rng_state()
    state = own.to(device, copy=True)
    dist.broadcast(state, group=ranks.group, group_src=0)
    torch.set_rng_state(state.cpu())
    try:
        yield
    finally:
        if ranks.rank != 0:
            torch.set_rng_state(own)
