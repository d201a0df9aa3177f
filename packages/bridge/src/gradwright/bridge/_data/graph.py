"""Listing the nodes of an autograd graph."""

from typing import Any

_SAFE_DEPTH = 1000


def nodes_below(root: Any) -> list[Any]:
    """Return `root` and every node that it reaches, once each, without recursion."""
    nodes, seen = [] if root is None else [root], {None, root}
    for node in nodes:
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    if len(nodes) > _SAFE_DEPTH:
        # torch frees a node that Python has seen by recursion, which can overflow the C stack.
        # Python frees nested containers without, so make one the last owner of each child.
        for node in nodes:
            node.metadata["gradwright.children"] = node.next_functions
    return nodes
