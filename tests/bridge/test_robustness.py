"""Deep graphs, Ctrl-C, device threads, and what outlives an op."""

import gc
import itertools
import os
import subprocess
import sys
import warnings
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import func

from gradwright.bridge import argmin, implicit, numpy_op


def run(program):
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.slow
def test_graphs_of_60_000_nodes():
    run("""
import numpy as np, torch
from gradwright.bridge import implicit, numpy_op, spsolve
def deep(x):
    for _ in range(60_000):
        x = x + 1
    return x
p = torch.ones(1, dtype=torch.float64, requires_grad=True)
with torch.no_grad():
    implicit(lambda p: p + 60_000, lambda x, p: x - deep(p))(p)
matrix = torch.sparse_coo_tensor([[0], [0]], deep(p), (1, 1))
torch.autograd.grad(spsolve(matrix, p), p, create_graph=True)
del matrix
x, same = p, numpy_op(np.copy, lambda g, y, x: g)
for _ in range(60_000):
    x = same(x)
del x
""")


def test_a_device_with_a_thread_of_its_own():
    command, root = (
        [sys.executable, "-m", "tests.bridge.threaded_device"],
        Path(__file__).parents[2],
    )
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        cwd=root,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
    assert done.returncode == 0, done.stderr[-2000:]


def torch_state():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch._C._is_multithreading_enabled(),
        torch._C._len_torch_function_stack(),
        torch._C._functorch.get_dynamic_layer_stack_depth(),
        torch._C._autograd._top_saved_tensors_default_hooks(True),
    )


@pytest.mark.parametrize("make", [implicit, argmin])
def test_an_interrupt_anywhere_leaves_torch_as_it_was(make):
    equations = {implicit: lambda x, p: x.exp() - p, argmin: lambda x, p: x.exp() - p * x}
    solve, p = make(np.log, equations[make]), torch.tensor(2.0, requires_grad=True)
    hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t)
    places, target = {}, None

    def trace(frame, event, _):
        if not any(part in frame.f_code.co_filename for part in ("gradwright", "overrides")):
            return None
        place = frame.f_code, frame.f_lineno, event
        places[place] = None
        if place == target:
            raise KeyboardInterrupt
        return trace

    def attempt():
        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            torch.autograd.grad(solve(p), p)
        except KeyboardInterrupt as interrupt:
            return interrupt, torch_state()
        finally:
            sys.settrace(previous)
        return None, torch_state()

    with torch.autocast("cpu"), hooks:
        before = attempt()[1]
        guards = [
            place
            for place in places
            if "private" in place[0].co_filename or "overrides" in place[0].co_filename
        ]
        for target in [*guards, *itertools.islice(places, 0, None, 25)]:
            interrupt, during = attempt()
            del interrupt  # its frames may hold guards, whose release must change nothing either
            assert during == torch_state() == before, target


def test_a_compiled_graph_does_not_keep_its_op_alive():
    op = numpy_op(np.sin, lambda g, y, x: g * np.cos(x), output_shapes=(2,))
    compiled = torch.compile(lambda op, x: op(x), fullgraph=True, backend="aot_eager")
    compiled(op, torch.ones(2, requires_grad=True)).sum().backward()
    alive = weakref.ref(op)
    del op
    gc.collect()
    assert alive() is None


class Scale:
    def __init__(self, weight):
        self.weight = weight

    def forward(self, ctx, x):
        return None, x * self.weight.item()

    def backward(self, ctx, g):
        return g * self.weight.item()


@pytest.mark.parametrize(("size", "count"), [(10, 0), (1000, 1)])
def test_costly_forward_mode_warns_once(size, count):
    op, x = numpy_op(np.negative, lambda g, y, x: -g), torch.ones(size)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            func.jvp(op, (x,), (x,))
    assert sum("Give it a `jvp` rule" in str(w.message) for w in caught) == count


def test_importing_loads_no_extra_and_no_compiler():
    heavy = "{'scipy', 'casadi', 'torch._dynamo'}"
    code = f"import sys, gradwright.bridge; sys.exit(bool({heavy} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
