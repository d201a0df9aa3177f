"""Telling a trainable coefficient from data that requires grad, such as collocation points."""

import contextlib
import math

from .. import _torch_private as private
from .._graph.graph import Graph
from .._graph.ops import OPS
from .._graph.site import Site

_NEAR = 12  # nodes


def is_coefficient(graph: Graph, leaf: int) -> bool:
    """Tell whether a leaf is one number, or is repeated over a batch soon after it enters."""
    structure = graph.structure
    if (shape := structure.outputs(leaf)[0][0]) is not None and math.prod(shape) == 1:
        return True
    nodes = [leaf]
    for below in nodes:
        for node, slot in structure.consumers[below][:_NEAR]:
            op = OPS[structure.names[node]]
            # Picking rows of a table is what a minibatch does to data, too.
            if op.rule is not None and not (op.reads_data and len(structure.inputs[node]) == 1):
                with contextlib.suppress(private.UnreadableNodeError):
                    use = op.rule(site := Site(graph, node), slot)
                    is_plain = use is not None and use.view is None and not use.stacked
                    if use and is_plain and 0 in use.dims and site.shape[0] > 1:
                        return True
            if sum(edge is not None for edge in structure.inputs[node]) == 1 and len(nodes) < _NEAR:
                nodes.append(node)
    return False
