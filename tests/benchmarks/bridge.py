"""What the bridge costs beside a hand-written Function. Run: python -m tests.benchmarks.bridge"""

import sys
import time
from types import SimpleNamespace

import numpy as np
import scipy.sparse.linalg
import torch

from gradwright.bridge import create_autograd_function, implicit, numpy_op, spsolve
from tests.benchmarks.timing import interleaved, print_table
from tests.bridge.matrices import grid_laplacian
from tests.bridge.poisson import laplacian, poisson, poisson_inverse

CLOCK = time.process_time if "--cpu-time" in sys.argv else time.perf_counter


class HandWritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return torch.from_numpy(g.numpy() * np.cos(x.detach().numpy()))


class Sine:
    def forward(self, ctx, x):
        return SimpleNamespace(x=x), np.sin(x)

    def backward(self, ctx, g):
        return g * np.cos(ctx.x)


def sine_vjp(g, y, x):
    return g * np.cos(x)


def overhead(size, unit, scale, **timing):
    x, g = torch.randn(size, requires_grad=True), torch.ones(size)
    function = create_autograd_function(Sine())
    ops = {
        "hand-written Function": HandWritten.apply,
        "numpy_op": numpy_op(np.sin, sine_vjp),
        "numpy_op, copy=False": numpy_op(np.sin, sine_vjp, copy=False),
        "create_autograd_function": lambda x: function.apply(None, x)[1],
    }
    steps = {name: lambda op=op: torch.autograd.grad(op(x), x, g) for name, op in ops.items()}
    times = interleaved(steps, clock=CLOCK, **timing)
    base = times["hand-written Function"]
    rows = [(name, t * scale, t / base) for name, t in times.items()]
    print_table(f"Forward plus backward, {size:,} elements", ("op", unit, "ratio"), rows)


def batching():
    x = torch.randn(256, 8)
    ops = {
        "loop": numpy_op(np.sin, sine_vjp),
        "vectorized=True": numpy_op(np.sin, sine_vjp, vectorized=True),
    }
    steps = {
        name: lambda op=op: torch.vmap(torch.func.grad(lambda x: op(x).sum()))(x)
        for name, op in ops.items()
    }
    rows = [(name, t * 1e3) for name, t in interleaved(steps, clock=CLOCK).items()]
    print_table("vmap(grad) over 256 examples", ("batching", "ms"), rows)


def large_system():
    source = torch.rand(317, 317, dtype=torch.float64, requires_grad=True)
    weights = torch.randn_like(source)
    exact = poisson(weights.numpy())
    rows = []
    for name, preconditioner in {"none": None, "fast Poisson": poisson_inverse}.items():
        u = implicit(poisson, lambda u, f: laplacian(u) - f, preconditioner=preconditioner)(source)
        start = CLOCK()
        (gradient,) = torch.autograd.grad(u, source, weights)
        seconds = CLOCK() - start
        error = np.linalg.norm(gradient.numpy() - exact) / np.linalg.norm(exact)
        rows.append((name, seconds, f"{error:.0e}"))
    header = ("preconditioner", "backward, s", "relative error")
    print_table("implicit on a Poisson problem with 100,489 unknowns", header, rows)


class HandWrittenSolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, indices, values, b):
        ctx.indices = indices.numpy()
        matrix = scipy.sparse.csc_array((values.detach().numpy(), tuple(ctx.indices)))
        ctx.factors = scipy.sparse.linalg.splu(matrix)
        ctx.x = ctx.factors.solve(b.detach().numpy())
        return torch.from_numpy(ctx.x.copy())

    @staticmethod
    def backward(ctx, g):
        u, (rows, columns) = ctx.factors.solve(g.numpy(), "T"), ctx.indices
        return None, torch.from_numpy(-u[rows] * ctx.x[columns]), torch.from_numpy(u)


def sparse_solve():
    from torchsparsegradutils import sparse_generic_solve

    (values, coo), (_, csr) = grid_laplacian(100, "coo"), grid_laplacian(100, "csr")
    indices = coo(values).indices()
    b, weights = torch.rand(2, 10_000, dtype=torch.float64)
    b.requires_grad_()
    solvers = {
        "hand-written Function on splu": lambda: HandWrittenSolve.apply(indices, values, b),
        "spsolve, COO": lambda: spsolve(coo(values), b),
        "spsolve, CSR": lambda: spsolve(csr(values), b),
        "torchsparsegradutils": lambda: sparse_generic_solve(coo(values), b[:, None])[:, 0],
    }
    steps = {
        name: lambda solve=solve: torch.autograd.grad(solve(), (values, b), weights)[0]
        for name, solve in solvers.items()
    }
    times, first, rows = interleaved(steps, rounds=9, clock=CLOCK), next(iter(steps)), []
    exact = steps[first]()
    for name, step in steps.items():
        error = (step() - exact).norm() / exact.norm()
        rows.append((name, times[name] * 1e3, times[name] / times[first], f"{error:.0e}"))
    title = "A Poisson matrix with 10,000 unknowns, forward plus backward"
    print_table(title, ("solver", "ms", "ratio", "relative error"), rows)


if __name__ == "__main__":
    overhead(8, "µs", 1e6, rounds=41, calls=300)
    overhead(10_000_000, "ms", 1e3, rounds=41)
    batching()
    large_system()
    sparse_solve()
