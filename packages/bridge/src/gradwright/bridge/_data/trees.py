"""Nested tuples, lists, dicts and dataclasses: taking them apart and putting them together."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

Path = tuple[Any, ...]


class Placeholder:
    """Stands for leaf number `index` in a *template*: a tree with its tensors taken out."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return the (key, child) pairs of a container, or None for a leaf."""
    if isinstance(node, (tuple, list)):
        return enumerate(node)
    if isinstance(node, dict):
        return node.items()
    if hasattr(type(node), "__dataclass_fields__"):
        return [
            (key, getattr(node, key)) for key in node.__dataclass_fields__ if hasattr(node, key)
        ]
    return None


def rebuild(node: Any, items: dict[Any, Any]) -> Any:
    """Return a container like `node` with other children."""
    kind: Any = type(node)
    if isinstance(node, tuple) and hasattr(kind, "_make"):
        return kind._make(items.values())
    if isinstance(node, (tuple, list)):
        return tuple(items.values()) if isinstance(node, tuple) else list(items.values())
    if kind is dict:
        return items
    twin = copy.copy(node)
    if isinstance(twin, dict):
        twin.clear()
        twin.update(items)
    else:
        for key, child in items.items():
            object.__setattr__(twin, key, child)
    return twin


def map_leaves(function: Callable[[Any, Path], Any], node: Any, path: Path = ()) -> Any:
    """Apply `function(leaf, path)` to each leaf. A container that does not change is not copied."""
    pairs = children(node)
    if pairs is None:
        return function(node, path)
    items, changed = {}, False
    for key, child in pairs:
        items[key] = mapped = map_leaves(function, child, (*path, key))
        changed = changed or mapped is not child
    return rebuild(node, items) if changed else node


def copy_containers(node: Any) -> Any:
    """Return the same leaves in containers of their own."""
    pairs = children(node)
    if pairs is None or hasattr(node, "__del__"):  # a twin would release what this one owns
        return node
    old = dict(pairs)
    items = {key: copy_containers(child) for key, child in old.items()}
    if any(items[key] is not child for key, child in old.items()):
        return rebuild(node, items)
    return node if isinstance(node, tuple) else copy.copy(node)


def flatten(tree: Any, select: Callable[[Any], bool]) -> tuple[list[Any], list[Path], Any]:
    """Return the selected leaves, their paths, and the template that is left without them."""
    leaves: list[Any] = []
    paths: list[Path] = []

    def visit(leaf: Any, path: Path) -> Any:
        if not select(leaf):
            return leaf
        leaves.append(leaf)
        paths.append(path)
        return Placeholder(len(leaves) - 1)

    return leaves, paths, map_leaves(visit, tree)


def fill(template: Any, leaves: Sequence[Any]) -> Any:
    """Undo `flatten`."""
    if type(template) is Placeholder:
        return leaves[template.index]
    return map_leaves(
        lambda leaf, _: leaves[leaf.index] if type(leaf) is Placeholder else leaf, template
    )


def pick(tree: Any, template: Any, path: Path) -> Any:
    """Return what `tree` holds at a path of `template`. None stands for a whole branch.

    Raises:
        LookupError: If the two are not nested alike along the path.
    """
    for key in path:
        if tree is None:
            break
        if isinstance(template, (tuple, list)):
            if not isinstance(tree, (tuple, list)) or len(tree) != len(template):
                raise LookupError(f"{describe(tree)} in place of {describe(template)}")
            tree, template = tree[key], template[key]
            continue
        entries = dict(children(tree) or ())
        if key not in entries:
            raise LookupError(f"{describe(tree)} with no entry {key!r}")
        tree, template = entries[key], dict(children(template) or ())[key]
    return tree


def describe(value: Any) -> str:
    kind = type(value).__name__
    if isinstance(value, (tuple, list, dict)):
        return f"a {kind} of length {len(value)}"
    return "None" if value is None else f"a value of type {kind}"


def subscripts(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def is_nest(value: Any) -> bool:
    return children(value) is not None
