"""Keeping the ranks of a job in step: they go on together, or all of them raise."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch_private as private
from .._graph.graph import Graph

RowMode = Literal["shared", "sharded"]


@dataclass
class Declaration:
    """What one rank is about to do.

    Attributes:
        reports: Whether it wants the Gramian, whatever the aggregator needs.
        settings: What must be equal on all ranks, by the name an error should give it.
        remedies: For some of those names, what the error should advise.
        heads: Checksums of task parameters that are taken to exist on this rank alone.
    """

    m: int = 0
    reports: bool = False
    settings: dict[str, str] = field(default_factory=dict)
    remedies: dict[str, str] = field(default_factory=dict)
    heads: set[str] = field(default_factory=set)

    def describe(self, name: str, tensors: Sequence[Tensor]) -> None:
        layout = _digest([(tuple(tensor.shape), tensor.dtype) for tensor in tensors])
        size = sum(tensor.numel() for tensor in tensors)
        setting = f"the shapes and dtypes of `{name}`"
        self.settings[setting] = f"{len(tensors)} tensors with {size} elements ({layout})"
        self.remedies[setting] = " List the same tensors, in one order, on every rank."

    def describe_found(self, name: str, tensors: Sequence[Tensor], graph: Graph) -> None:
        """For tensors found in the graph, which may come in another order on another rank."""
        values: list[object] = [checksum(tensor) for tensor in tensors]
        if len(set(values)) < len(values):  # only their places in the graph tell equal ones apart
            values += [graph.structure.names, graph.structure.inputs]
        setting = f"the default `{name}`"
        self.settings[setting] = f"{len(tensors)} tensors ({_digest(values)})"
        self.remedies[setting] = (
            f" Start all replicas from equal values. If the ranks' graphs differ, pass `{name}` "
            "explicitly, in one order."
        )


class Ranks:
    """A process group, and how its ranks' rows make up the Jacobian.

    Attributes:
        counts: Each rank's number of rows, once they have agreed.
        reporting: Whether any of them wants the Gramian.
        device: Where messages other than rows are kept.
    """

    def __init__(self, group: "dist.ProcessGroup", mode: RowMode | None, local: bool) -> None:
        self.group, self.mode, self._local = group, mode, local
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.counts: list[int] = []
        self.reporting = False
        kinds = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
        self.device = torch.device("cpu" if "cpu" in kinds else kinds[0])

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Run code that does not communicate. If it fails on any rank, all of them raise."""
        try:
            yield
        except Exception as error:
            self._first_failure(error)
            raise
        if (failure := self._first_failure(None)) is not None:
            raise RuntimeError(failure)

    def _first_failure(self, error: Exception | None) -> str | None:
        first = torch.tensor([self.size if error is None else self.rank], device=self.device)
        dist.all_reduce(first, dist.ReduceOp.MIN, group=self.group)
        if (rank := int(first)) == self.size:
            return None
        message = f"{type(error).__name__}: {error}" if rank == self.rank else None
        return f"Rank {rank} failed, so no rank took this step. {self._gather_json(message)[rank]}"

    @contextlib.contextmanager
    def agreement(self) -> Iterator[Declaration]:
        """Run the local part of a step `together`, and then compare what the ranks declared."""
        ours = Declaration(settings={"`rows`": repr(self.mode)})
        with self.together():
            if self._local:
                raise ValueError("`group` and `local=True` exclude each other, but both are given.")
            if self.mode not in ("shared", "sharded"):
                raise ValueError(
                    f'With a `group`, `rows` must be "shared" or "sharded", but is {self.mode!r}.'
                )
            yield ours
        summary = [ours.m, ours.reports, len(ours.heads), int(_digest(ours.settings), 16)]
        everyone = self._gather(torch.tensor(summary, device=self.device))
        self.counts, reports, heads, digests = everyone.T.tolist()
        self.reporting = any(reports)
        if len(set(digests)) > 1:
            raise RuntimeError(self._disagreement(ours))
        if not any(self.counts):
            raise ValueError("There must be at least one objective, but no rank has any.")
        if self.mode == "shared" and len(set(self.counts)) > 1:
            raise RuntimeError(
                'With rows="shared" all ranks must have the same number of objectives, but '
                f'{_odd_one_out(self.counts)}. Use rows="sharded" if each owns different ones.'
            )
        if any(heads) and len(set().union(*self._gather_json(list(ours.heads)))) < sum(heads):
            raise RuntimeError(
                'With rows="sharded" a task\'s parameters belong to its rank, but several ranks '
                "have equal ones. List copies that must stay equal in `replicated_params`, or pass "
                "`replicated_params=()` if they are equal by coincidence."
            )

    def _disagreement(self, ours: Declaration) -> str:
        settings, remedies = zip(*self._gather_json([ours.settings, ours.remedies]), strict=True)
        names = dict.fromkeys(name for theirs in settings for name in theirs)
        values = {name: [theirs.get(name, "none") for theirs in settings] for name in names}
        name = next(name for name in names if len(set(values[name])) > 1)
        remedy = next((theirs[name] for theirs in remedies if name in theirs), "")
        return f"The ranks must agree on {name}, but {_odd_one_out(values[name])}.{remedy}"

    def _gather(self, ours: Tensor) -> Tensor:
        """Return `[size, *ours.shape]`."""
        everyone = ours.new_empty(self.size, *ours.shape)
        dist.all_gather(list(everyone), ours, group=self.group)
        return everyone

    def _gather_json(self, value: object) -> list[Any]:
        # `all_gather_object` would need NumPy, which this package does not depend on.
        text = json.dumps(value).encode()
        longest = int(self._gather(torch.tensor([len(text)], device=self.device)).max())
        padded = torch.tensor(list(text.ljust(longest)), dtype=torch.uint8, device=self.device)
        return [json.loads(bytes(row)) for row in self._gather(padded).tolist()]

    @contextlib.contextmanager
    def one_random_stream(self) -> Iterator[None]:
        """Let every rank draw from the CPU generator what the group's first rank draws."""
        own = torch.get_rng_state()
        first = own.to(self.device, copy=True)
        dist.broadcast(first, group=self.group, group_src=0)
        torch.set_rng_state(first := first.cpu())
        try:
            yield
        finally:
            # Generators that were in step stay in step, and the others keep their own stream.
            if not torch.equal(own, first):
                torch.set_rng_state(own)


def ranks_of(group: "dist.ProcessGroup | None", rows: RowMode | None, local: bool) -> Ranks | None:
    """Place a call in its job; None means this process alone. `agreement` checks the rest."""
    if group is not None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"`group` must be a process group that this rank is in, but is {group!r}."
            )
        return Ranks(group, rows, local)
    if rows is not None:
        raise ValueError(
            f"`rows` needs a `group`, but rows={rows!r} came without one. Note that "
            "`torch.distributed.group.WORLD` is None before `init_process_group`."
        )
    if not local and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise RuntimeError(
            "This job has several ranks, and Jacobian descent bypasses DDP, so their replicas "
            "would drift apart. Pass `group=torch.distributed.group.WORLD` with `rows=`, or "
            "`local=True` to aggregate this rank's objectives alone."
        )
    return None


def agreement(ranks: Ranks | None) -> contextlib.AbstractContextManager[Declaration]:
    return contextlib.nullcontext(Declaration()) if ranks is None else ranks.agreement()


def together(ranks: Ranks | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if ranks is None else ranks.together()


def refuse_collective_backward(graph: Graph) -> None:
    """Ranks make different backward passes, so a collective inside one would not be matched."""
    for node, name in enumerate(graph.structure.names):
        is_foreign = node in graph.structure.foreign
        if private.communicates(graph.node(node) if is_foreign else None, name):
            raise RuntimeError(
                f"The graph holds {name}, which is not supported with a `group`: its backward "
                "mixes the ranks' rows. Replace SyncBatchNorm by another normalisation, and detach "
                "tensors before gathering them from other ranks."
            )


def checksum(tensor: Tensor) -> str:
    """Digest the shape and about a hundred evenly spaced values: equal for replicas."""
    flat = tensor.detach().reshape(-1)
    return _digest([tuple(tensor.shape), flat[:: len(flat) // 64 | 1].tolist()])


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _odd_one_out(values: Sequence[object]) -> str:
    rank = next(rank for rank, value in enumerate(values) if value != values[0])
    return f"rank 0 has {values[0]} and rank {rank} has {values[rank]}"
