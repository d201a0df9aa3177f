"""The `.jac` of some tensors as one Jacobian, whose rows may have names."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._linalg.matrix import Jacobian
from .._linalg.rows import DenseRows, Rows
from .._shared.undo import interruptible
from ..aggregation._names import Names, merged
from . import arguments
from .accumulate import accumulate_jacs, check_receivers, check_rows


class _Notes(NamedTuple):
    """What is known of a tensor's `.jac`.

    Attributes:
        heads: The ids of the parameters that `mtl_backward` gave a `.grad` in place of a `.jac`.
    """

    names: Names | None = None
    heads: frozenset[int] = frozenset()


_notes = WeakIdKeyDictionary()


def _notes_on(tensor: Tensor) -> _Notes:
    notes: _Notes = _notes.get(tensor, _Notes())
    jac = getattr(tensor, "jac", None)
    is_current = jac is not None and (not notes.names or len(notes.names.present) == len(jac))
    return notes if is_current else _Notes()


@interruptible
def clear_jacs(params: arguments.Tensors) -> None:
    """Delete the `.jac` of each of `params` that has one, which `zero_grad` does not do."""
    for tensor in arguments.tensor_list(params, "params"):
        vars(tensor).pop("jac", None)
        if tensor in _notes:
            del _notes[tensor]


def check_jac_receivers(
    tensors: Sequence[Tensor], m: int, name: str, names: Names | None = None
) -> None:
    """Check that `m` rows, with any `names`, can be added to each `.jac`."""
    check_receivers(tensors, name, "jac")
    for at, tensor in enumerate(tensors):
        if getattr(tensor, "jac", None) is not None and bool(_notes_on(tensor).names) != bool(
            names
        ):
            raise RuntimeError(
                f"`{name}[{at}]` has a .jac whose rows have {'no ' if names else ''}names, unlike "
                "these objectives. Pass a dict of losses to all calls or to none, or call "
                "`clear_jacs` first."
            )
        if names is None:
            check_rows(tensor, m, f"{name}[{at}]")


def add_jacs(
    tensors: Sequence[Tensor],
    jacobians: Sequence[Tensor],
    names: Names | None,
    heads: Iterable[Tensor] = (),
) -> None:
    """Add to each `.jac`, which `check_jac_receivers` has passed: name to name, or row to row."""
    ids, plain, grown, notes = frozenset(map(id, heads)), {}, {}, []
    for at, (tensor, jacobian) in enumerate(zip(tensors, jacobians, strict=True)):
        before, whole = _notes_on(tensor), names
        if before.names and names:
            whole = merged([before.names, names])
        if before.names and names and whole and before.names.present != names.present:
            there = _in_places(vars(tensor)["jac"], before.names, whole)
            grown[at] = there + _in_places(jacobian, names, whole)
        else:
            plain[at] = jacobian
        notes.append(_Notes(whole, ids if before.heads <= ids else before.heads | ids))
    accumulate_jacs([tensors[at] for at in plain], plain.values())
    for at, tensor in enumerate(tensors):
        if at in grown:
            vars(tensor)["jac"] = grown[at]
        _notes[tensor] = notes[at]


def _in_places(rows: Tensor, own: Names, whole: Names) -> Tensor:
    """Return a row for each of the `whole`'s names, with zeros for those that `rows` lack."""
    if own.present == whole.present:
        return rows
    places = torch.tensor(whole.places_of(own.present), dtype=torch.int64, device=rows.device)
    return rows.new_zeros(len(whole.present), *rows.shape[1:]).index_copy(0, places, rows)


def stored_jacobian(tensors: list[Tensor], *, keep_unused: bool) -> tuple[Jacobian, Names | None]:
    """Return the Jacobian that the `.jac` make up, and the names of its rows.

    Tensors that only absent objectives use have no `.jac`. They are left out, or with
    `keep_unused` count as zeros.
    """
    arguments.refuse_fsdp(None, tensors)
    arguments.refuse_mps(tensors)
    if not (trainable := arguments.trainable(tensors, "tensors")):
        raise ValueError("`tensors` must hold a tensor that requires grad, but is empty or frozen.")
    jacs = {id(t): jac for t in trainable if isinstance(jac := getattr(t, "jac", None), Tensor)}
    notes = {id(tensor): _notes_on(tensor) for tensor in trainable if id(tensor) in jacs}
    named = list(dict.fromkeys(note.names for note in notes.values() if note.names))
    names = merged(named) if named else None
    heads = frozenset[int]().union(*{note.heads for note in notes.values()})
    some_absent = names is not None and len(names.present) < len(names.every)

    targets, blocks, seen = list[Tensor](), dict[int, Rows](), set()
    for at, tensor in enumerate(tensors):
        if not tensor.requires_grad or id(tensor) in seen:
            continue
        seen.add(id(tensor))
        if (jac := jacs.get(id(tensor))) is None:
            if id(tensor) not in heads and not some_absent:
                raise ValueError(
                    f"`tensors[{at}]` must have a .jac, but has none. Call `backward` or "
                    "`mtl_backward` first, and list it in their inputs if the losses may not "
                    "use it."
                )
            if keep_unused and id(tensor) not in heads:
                targets.append(tensor)
            continue
        if jac.ndim == 0 or jac.shape[1:] != tensor.shape:
            raise ValueError(
                f"Each row of `tensors[{at}].jac` must have shape {tuple(tensor.shape)}, but the "
                f".jac has shape {tuple(jac.shape)}."
            )
        rows, own = jac.detach().to_dense(), notes[id(tensor)].names
        if names and not own:
            raise ValueError(
                f"The rows of `tensors[{at}].jac` must have names, as those of the other tensors "
                "do, but have none. Pass a dict of losses to all calls or to none."
            )
        blocks[len(targets)] = DenseRows(_in_places(rows, own, names) if own and names else rows)
        targets.append(tensor)
    if names is None:
        arguments.check_same_rows(list(jacs.values()), "tensors")
    m = len(names.present) if names else len(next(iter(jacs.values())))
    return Jacobian(m, targets, blocks), names
