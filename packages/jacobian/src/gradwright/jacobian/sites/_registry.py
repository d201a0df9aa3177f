"""Adding entries to the table of ops."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from .._graph.ops import OPS, Op, Passage, Rule

_Rule = TypeVar("_Rule", bound=Rule)
_Passage = TypeVar("_Passage", bound=Passage)


def register_rule(*node_names: str, passage: Passage | None = None) -> Callable[[_Rule], _Rule]:
    """Return a decorator that makes `rule(site, slot)` the rule for nodes of these names.

    `slot` is a position in `site.node.next_functions`. The rule returns a `Use`, or None if it
    does not cover that input. A later rule for the same name replaces the earlier one.

    Args:
        *node_names: Values of `tensor.grad_fn.name()`, such as `"AddmmBackward0"`.
        passage: How the op keeps samples apart, as for `register_passage`.
    """
    _check_names(node_names)

    def register(rule: _Rule) -> _Rule:
        if passage is not None:
            register_passage(*node_names)(passage)
        OPS.update({name: replace(OPS[name], rule=rule) for name in node_names})
        return rule

    return register


def register_passage(*node_names: str) -> Callable[[_Passage], _Passage]:
    """Return a decorator that declares how nodes of these names keep samples apart.

    `passage(link)` is asked about each output and input of a node. It returns, for each dimension
    of the output, the dimension of the input that it is, or None. Say so only where index i of the
    input's gradient depends on index i of the cotangent alone, and linearly. The declaration is
    trusted, and spares the passes that would otherwise measure the graph below the node.

    Args:
        *node_names: Values of `tensor.grad_fn.name()`, such as `"GainBackward"`.
    """
    _check_names(node_names)

    def register(passage: _Passage) -> _Passage:
        if not callable(passage):
            raise TypeError(f"`passage` must be a function of a Link, but is {passage!r}.")
        entry = Op(passage, every_output=True, declared=True)
        OPS.update({name: replace(entry, rule=OPS[name].rule) for name in node_names})
        return passage

    return register


def built_in(names: str, passage: Passage | None = None, **known: Any) -> Callable[[_Rule], _Rule]:
    """Return a decorator that enters one of torch's ops, with the function as its rule."""

    def register(rule: _Rule) -> _Rule:
        OPS.add(names, Op(passage, rule=rule, **known))
        return rule

    return register


def _check_names(names: Sequence[object]) -> None:
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f"`node_names` must be one or more values of grad_fn.name(), but got {names!r}."
        )
