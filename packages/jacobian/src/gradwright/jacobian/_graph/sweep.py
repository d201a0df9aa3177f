"""One backward pass that collects the cotangents at some nodes and skips the weight gradients."""

import functools
import threading
from collections.abc import Callable, Collection
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from .graph import Graph
from .hooks import Gradients, Watch, unsealed
from .objectives import Seeds


def sweep(
    graph: Graph,
    seeds: Seeds,
    nodes: Collection[Node],
    collect: Callable[[Node, Tensor], object],
    *,
    watch: bool = False,
) -> bool:
    """Call `collect(node, cotangent)` for each of `nodes` that the seeds reach.

    Returns:
        With `watch`, whether a user's hook took part. Otherwise False.
    """
    run = graph.above(nodes)
    lowest = [node for node in nodes if node not in run]
    starts = [(graph.roots[position], seed) for position, seed in seeds]
    watcher = Watch(graph, starts, run.union(lowest)) if watch else None
    caller = threading.get_ident()

    def before(node: Node, gradients: Gradients) -> None:
        if gradients[0] is not None and threading.get_ident() == caller:
            collect(node, unsealed(gradients[0]))

    # With every node run in this thread, the hooks can tell this pass from any other on the graph.
    with torch.autograd.set_multithreading_enabled(False), ExitStack() as hooks:
        # For a node that it goes on to run, `autograd.grad` returns the cotangent from before the
        # tensor's hooks. A pre-hook sees it after them.
        for node in nodes:
            if node in run:
                hooks.enter_context(node.register_prehook(functools.partial(before, node)))
        if watcher:
            for node in run:
                hooks.enter_context(watcher.attach(node))
        reached = torch.autograd.grad(
            [GradientEdge(*edge) for edge, _ in starts],
            [GradientEdge(node, 0) for node in lowest],
            [seed for _, seed in starts],
            retain_graph=True,
            allow_unused=True,
        )
    for node, cotangent in zip(lowest, reached, strict=True):
        if watcher:
            watcher.check((node, 0), cotangent)
        before(node, (cotangent,))
    return watcher is not None and watcher.saw_hooks()
