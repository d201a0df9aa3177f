"""Templates: nests of arguments or results in which a `Placeholder` stands for each tensor."""

from collections.abc import Callable
from typing import Any

from .._shared.nests import Path, children, extract, leaves_with_paths, rebuild


def flatten(nest: Any, select: Callable[[Any], bool]) -> tuple[list[Any], list[Path], Any]:
    """Return the selected leaves, their paths, and the template that is left without them."""
    leaves: list[Any] = []
    template = extract(nest, leaves, select)
    return leaves, [path for path, leaf in leaves_with_paths(nest) if select(leaf)], template


def copy_containers(nest: Any) -> Any:
    """Return the same leaves in containers of their own."""
    items = children(nest)
    if items is None or hasattr(nest, "__del__"):  # a copy would release what this one owns
        return nest
    copies = [(key, copy_containers(item)) for key, item in items]
    same = all(new is old for (_, new), (_, old) in zip(copies, items, strict=True))
    return nest if same and isinstance(nest, tuple) else rebuild(nest, copies)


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
