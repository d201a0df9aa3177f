"""Asking Dynamo, while it traces, for what traced code cannot read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling


def traced_attributes(owner: object) -> dict[str, Any]:
    """A copy of `vars(owner)`, in a form that Dynamo can trace."""
    if _DYNAMO_ITERATES_VARS or not is_dynamo_compiling():
        return dict(owner.__dict__.items())
    torch._dynamo.comptime.comptime(_note_names)
    return {name: getattr(owner, name) for name in _noted()}


def ask_of_fakes(
    question: Callable[[list[Tensor], list[Tensor]], str | None],
    first: list[Tensor],
    second: list[Tensor],
) -> str | None:
    """Under Dynamo: `question(first, second)` of the fake tensors, which have an autograd graph."""
    torch._dynamo.comptime.comptime(_note_answer)
    return _noted()[0] or None


_DYNAMO_ITERATES_VARS = bool(torch.__version__ >= "2.13")
_notes: list[str] = []  # Dynamo compiles under a lock


def _note_names(context: Any) -> None:
    owner = context.get_local("owner")._i_will_not_complain_if_bc_breaks_VariableTracker()
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    pending = tracer.output.side_effects.store_attr_mutations.get(owner.realize(), {})
    _notes[:] = {**vars(owner.value), **pending}


def _note_answer(context: Any) -> None:
    question = context.get_local("question")._i_will_not_complain_if_bc_breaks_VariableTracker()
    groups = [context.get_local(name).as_proxy() for name in ("first", "second")]
    fakes = [[proxy.node.meta["example_value"] for proxy in group] for group in groups]
    _notes[:] = [question.get_function()(*fakes) or ""]


def _noted() -> tuple[str, ...]:
    return tuple(_notes)


# What `torch.compiler.assume_constant_result` does, without importing Dynamo.
_noted._dynamo_marked_constant = True  # type: ignore[attr-defined]
