"""Keeping the ranks of a job in step: they go on together, or all of them raise."""

import contextlib
import hashlib
import json
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .._graph.graph import Graph
from .._shared import fsdp_private
from .._shared import torch_private as private
from .._shared.graph import live_instances
from ..aggregation._names import Names
from .layout import Holding, Layout, layout_of, odd_one_out

RowMode = Literal["shared", "sharded"]
Attempt = Callable[..., None]

_devices: "weakref.WeakKeyDictionary[dist.ProcessGroup, torch.device]" = weakref.WeakKeyDictionary()


@dataclass
class Declaration:
    """What one rank is about to do.

    Attributes:
        reports: Whether it wants the Gramian, whatever the aggregator needs.
        settings: What must be equal on all ranks, by the name an error should give it.
        remedies: For some of those names, what the error should advise.
        claims: Checksums of tensors that are taken to exist on this rank alone.
        objection: The error if another rank claims one of them too.
    """

    m: int = 0
    names: Names | None = None
    reports: bool = False
    settings: dict[str, str] = field(default_factory=dict)
    remedies: dict[str, str] = field(default_factory=dict)
    claims: set[str] = field(default_factory=set)
    objection: str = ""

    def claim(self, tensors: Sequence[Tensor], objection: str) -> None:
        # Constant initial values are equal by coincidence.
        varied = (sample for sample in _samples(tensors) if len(set(sample[1])) > 1)
        self.claims, self.objection = set(map(_digest, varied)), objection

    def describe(self, name: str, tensors: Sequence[Tensor]) -> None:
        layout = _digest([(tuple(tensor.shape), tensor.dtype) for tensor in tensors])
        size = sum(tensor.numel() for tensor in tensors)
        setting = f"the shapes and dtypes of `{name}`"
        self.settings[setting] = f"{len(tensors)} tensors with {size} elements ({layout})"
        self.remedies[setting] = " List the same tensors, in one order, on every rank."

    def describe_found(self, name: str, tensors: Sequence[Tensor], names: Names | None) -> None:
        """For tensors found in the graph, which may come in another order on another rank."""
        values: list[object] = list(map(_digest, _samples(tensors)))
        tasks, counts = names.present if names else (), Counter(values)
        # Equal ones, such as the weights of new norms, are told apart by their places in a module.
        equal = [at for at, value in enumerate(values) if counts[value] > 1]
        for at, place in zip(equal, _places([tensors[at] for at in equal]), strict=True):
            values[at] = values[at], place
        if len(set(values)) < len(values):
            raise ValueError(
                f"The default `{name}` holds tensors of equal values that no module tells apart, "
                f"so the ranks cannot match them up. Pass `{name}`, in one order on every rank."
            )
        values.append(sorted(tasks))  # The heads of different tasks may have started out equal.
        setting = f"the default `{name}`"
        self.settings[setting] = f"{len(tensors)} tensors ({_digest(values)})"
        self.remedies[setting] = (
            f" Start all replicas from equal values. If the ranks' graphs differ, or the names of "
            f"their objectives, pass `{name}` explicitly, in one order."
        )


class Ranks:
    """A process group, and how its ranks' rows make up the Jacobian.

    Attributes:
        layout: Set once they have agreed.
        reporting: Whether any of them wants the Gramian.
        device: Where messages other than rows are kept.
    """

    layout: Layout

    def __init__(self, group: "dist.ProcessGroup", mode: RowMode | None, local: bool) -> None:
        self.group, self.mode, self._local = group, mode, local
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.reporting = self._have_stopped = False
        kinds = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
        self.device = torch.device("cpu")
        if "cpu" not in kinds:
            self.device = group.bound_device_id or _devices.get(group) or torch.device(kinds[0])

    def locate(self, tensors: Iterable[Tensor]) -> None:
        """Keep messages on the model's device, which need not be the current one."""
        if self.device.type != "cpu" and self.group.bound_device_id is None:
            fitting = (
                tensor.device for tensor in tensors if tensor.device.type == self.device.type
            )
            # It is remembered for a later call that fails before it has seen a tensor.
            self.device = _devices[self.group] = next(fitting, self.device)

    @property
    def holding(self) -> Holding:
        return self.layout.holdings[self.rank]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Run code that communicates only after `meet`. If it fails on any rank, all raise."""
        try:
            yield
        except Exception as error:
            if not self._have_stopped:
                self._first_failure(error, 0)
            raise
        self.meet(0)

    @contextlib.contextmanager
    def together_at_the_end(self) -> Iterator[Attempt]:
        """For a run of collectives whose buffers exist, with work between them that may fail.

        It yields a function that does such work unless some has failed. The ranks take part in all
        collectives regardless, and raise together afterwards.
        """
        errors: list[Exception] = []

        def attempt(work: Callable[..., object], *args: object) -> None:
            try:
                if not errors:
                    work(*args)
            except Exception as error:
                errors.append(error)

        yield attempt
        with self.together():
            if errors:
                raise errors.pop()

    def meet(self, place: int) -> None:
        """Raise on all ranks unless all have come to the same numbered `place`."""
        if (failure := self._first_failure(None, place)) is not None:
            raise RuntimeError(failure)

    def _first_failure(self, error: Exception | None, place: int) -> str | None:
        self._have_stopped = True  # A collective that fails is not followed by another.
        ours = [self.size if error is None else self.rank, place, -place]
        least = torch.tensor(ours, device=self.device)
        dist.all_reduce(least, dist.ReduceOp.MIN, group=self.group)
        rank, lowest, highest = least.tolist()
        if rank < self.size:
            message = f"{type(error).__name__}: {error}" if rank == self.rank else None
            return (
                f"Rank {rank} failed, so no rank took this step. {self.gather_json(message)[rank]}"
            )
        if lowest != -highest:
            return (
                "With FSDP2 the ranks' losses must come through the same sharded modules, in one "
                "order, but they do not. Run the model on every rank, and let task heads be "
                "sharded with the root module and not each by itself. A rank without objectives "
                "passes an empty slice of the model's output, `output[:0]`."
            )
        self._have_stopped = False
        return None

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """Tell for each flag whether any rank has set it."""
        counts = torch.tensor(flags, dtype=torch.int64, device=self.device)
        dist.all_reduce(counts, group=self.group)
        return [bool(count) for count in counts.tolist()]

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
        digest = int(_digest(ours.settings), 16)
        summary = [ours.m, ours.reports, ours.names is not None, len(ours.claims), digest]
        everyone = self._gather(torch.tensor(summary, device=self.device))
        counts, reports, named, claims, digests = everyone.T.tolist()
        self.reporting = any(reports)
        if len(set(digests)) > 1:
            raise RuntimeError(self._disagreement(ours))
        lists = self.gather_json(ours.names) if any(named) else [None] * self.size
        names = [own and Names(tuple(own[0]), tuple(own[1])) for own in lists]
        self.layout = layout_of(self.mode, counts, names)
        if any(claims):
            sums, objections = zip(*self.gather_json([[*ours.claims], ours.objection]), strict=True)
            if len(set().union(*sums)) < sum(claims):
                raise RuntimeError(max(objections))

    def _disagreement(self, ours: Declaration) -> str:
        settings, remedies = zip(*self.gather_json([ours.settings, ours.remedies]), strict=True)
        names = dict.fromkeys(name for theirs in settings for name in theirs)
        values = {name: [theirs.get(name, "none") for theirs in settings] for name in names}
        name = next(name for name in names if len(set(values[name])) > 1)
        remedy = next((theirs[name] for theirs in remedies if name in theirs), "")
        return f"The ranks must agree on {name}, but {odd_one_out(values[name])}.{remedy}"

    def _gather(self, ours: Tensor) -> Tensor:
        """Return `[size, *ours.shape]`."""
        everyone = ours.new_empty(self.size, *ours.shape)
        dist.all_gather(list(everyone), ours, group=self.group)
        return everyone

    def gather_json(self, value: object) -> list[Any]:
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
    graph.may_communicate = False  # One in a custom backward shows only when it is called.
    for node in sorted(graph.structure.foreign):
        if fsdp_private.communicates(graph.node(node)):
            raise RuntimeError(
                f"The graph holds {graph.structure.names[node]}, which is not supported with a "
                "`group`: its backward mixes the ranks' rows. Replace SyncBatchNorm by another "
                "normalisation, and detach tensors before gathering them from other ranks."
            )


_known_places = WeakIdKeyDictionary()


def _places(tensors: Sequence[Tensor]) -> list[str]:
    """Return each parameter's name in the outermost modules that hold it, if any do.

    No tensor leads to its module, so the first call for it searches the garbage collector.
    """
    if missing := {id(tensor): tensor for tensor in tensors if tensor not in _known_places}:
        modules = [m for m in live_instances(nn.Module) if private.CHILDREN in vars(m)]
        inner = {id(child) for module in modules for child in module.children()}
        names: dict[int, set[str]] = {key: set() for key in missing}
        for module in modules:
            for name, parameter in () if id(module) in inner else module.named_parameters():
                names.get(id(parameter), set()).add(f"{type(module).__name__}.{name}")
        for key, tensor in missing.items():
            _known_places[tensor] = min(names[key], key=lambda n: (-len(n), n), default="")
    return [_known_places[tensor] for tensor in tensors]


def _samples(tensors: Sequence[Tensor]) -> list[tuple[tuple[int, ...], list[float]]]:
    """Return each tensor's shape and about a hundred evenly spaced values, for one wait in all."""
    if not tensors:
        return []
    flat = (tensor.detach().reshape(-1) for tensor in tensors)
    picked = [x[:: len(x) // 64 | 1].real.to(tensors[0].device, torch.float64) for x in flat]
    parts = torch.cat(picked).cpu().split([len(part) for part in picked])
    return [(tuple(t.shape), part.tolist()) for t, part in zip(tensors, parts, strict=True)]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
