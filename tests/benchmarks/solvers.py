"""Solver layers beside an expert's own adjoint, and beside peers.

Run: python -m tests.benchmarks.solvers [--cpu-time]
A job returns its contestants. Each runs forward and backward, and returns the gradients.
"""

import multiprocessing
import resource
import sys
import time

import casadi as ca
import numpy as np
import osqp
import quadprog
import torch
from scipy import sparse
from scipy.sparse.linalg import splu

from gradwright.bridge import argmin, factorized, from_casadi, implicit, spsolve
from tests.benchmarks.timing import interleaved, print_table
from tests.bridge.problems import random_qp
from tests.bridge.test_argmin import qp_layer

CLOCK = time.process_time if "--cpu-time" in sys.argv else time.perf_counter
SOLVING = []  # the seconds of each call that a layer made of the user's solver


def timed(solver):
    def solve(*args):
        start = CLOCK()
        result = solver(*args)
        SOLVING.append(CLOCK() - start)
        return result

    return solve


def through(layer, arrays, cotangent):
    def step():
        leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
        return torch.autograd.grad(layer(*leaves), leaves, torch.from_numpy(cotangent))

    return step


def control(horizon, batch, states=8, inputs=4, bound=0.3):
    """Steer x' = Ax + Bu to zero with bounded u. The unknowns are all states, then all inputs."""
    random, split = np.random.default_rng(0), horizon * states
    a = 0.98 * np.linalg.qr(random.standard_normal((states, states)))[0]
    b = 0.3 * random.standard_normal((states, inputs))
    starts, costs = random.standard_normal((batch, states)), random.uniform(0.5, 2, states + inputs)
    steps, size = sparse.eye_array(horizon), horizon * (states + inputs)
    on_states = sparse.eye_array(split) - sparse.kron(sparse.eye_array(horizon, k=-1), a)
    model = sparse.hstack([on_states, -sparse.kron(steps, b)], "csr")
    box = sparse.eye_array(size - split, size, k=split, format="csr")
    rows, cotangent = (
        sparse.csc_matrix(sparse.vstack([model, box])),
        random.standard_normal((batch, size)),
    )
    owner = np.r_[np.tile(np.arange(states), horizon), states + np.tile(np.arange(inputs), horizon)]

    def plan(start, costs):
        first, edge = np.pad(a @ start, (0, split - states)), np.full(size - split, bound)
        solver, options = osqp.OSQP(), {"eps_abs": 1e-7, "eps_rel": 1e-7, "polishing": True}
        hessian = sparse.diags(costs[owner], format="csc")
        solver.setup(
            hessian,
            np.zeros(size),
            rows,
            np.r_[first, -edge],
            np.r_[first, edge],
            verbose=False,
            **options,
        )
        return solver.solve(raise_error=True).x

    def dynamics(z, start, costs):
        x, u = z[:split].reshape(horizon, -1), z[split:].reshape(horizon, -1)
        before = torch.cat([start[None], x[:-1]])
        return x - before @ torch.from_numpy(a.T) - u @ torch.from_numpy(b.T)

    layer = argmin(
        timed(plan),
        lambda z, start, costs: costs[owner] @ z.square() / 2,
        eq=dynamics,
        ineq=lambda z, start, costs: (z[split:] - bound, -z[split:] - bound),
    )

    def by_hand():
        of_starts, of_costs = [], 0
        for start, v in zip(starts, cotangent, strict=True):
            z = plan(start, costs)
            held = sparse.vstack([model, box[np.flatnonzero(abs(z[split:]) > bound - 1e-7)]])
            kkt = sparse.block_array([[sparse.diags_array(costs[owner]), held.T], [held, None]])
            u = splu(kkt.tocsc()).solve(np.pad(v, (0, held.shape[0])))
            of_starts.append(u[size : size + states] @ a)
            of_costs -= np.bincount(owner, u[:size] * z)
        return np.array(of_starts), of_costs

    return {
        "by hand": by_hand,
        "ours": through(torch.vmap(layer, (0, None)), (starts, costs), cotangent),
    }


def by_moreau(n, m, batch):
    import moreau
    from moreau.torch import Solver

    def full(rows):
        return n * torch.arange(rows + 1), torch.arange(n).repeat(rows)

    settings = moreau.Settings(device="cpu", batch_size=batch)
    solver = Solver(n, m, *full(n), *full(m), moreau.Cones(num_nonneg_cones=m), settings)
    return lambda q, p, g, h: solver.solve(q.flatten(1), g.flatten(1), p, h).x


def dense_qps(arrays, in_dims):
    """min xᵀ(RRᵀ)x/2 + pᵀx with Gx ≤ h, for arrays (R, p, G, h). qpth comes first."""
    from qpth.qp import QPFunction

    (batch, n), m, nothing = arrays[1].shape, arrays[3].shape[-1], torch.zeros(0).double()
    cotangent, moreau = np.random.default_rng(1).standard_normal((batch, n)), by_moreau(n, m, batch)
    ours = argmin(
        timed(lambda q, p, g, h: quadprog.solve_qp(q, -p, -g.T, -h)[0]),
        lambda x, q, p, g, h: (q @ x / 2 + p) @ x,
        ineq=lambda x, q, p, g, h: g @ x - h,
    )

    def expanded(solve):
        def layer(*tensors):
            pairs = zip(tensors, in_dims, strict=True)
            return solve(
                *[t if dim == 0 else t.expand(batch, *t.shape).contiguous() for t, dim in pairs]
            )

        return layer

    layers = {
        "qpth": expanded(lambda *tensors: QPFunction(verbose=-1)(*tensors, nothing, nothing)),
        "ours": torch.vmap(ours, in_dims),
        "Moreau": expanded(moreau),
    }
    return {
        name: through(
            lambda root, *rest, layer=layer: layer(root @ root.mT, *rest), arrays, cotangent
        )
        for name, layer in layers.items()
    }


def shared_qps(n=50, batch=128):
    random = np.random.default_rng(0)
    factor, g = random.standard_normal((2, n, n))
    root = np.linalg.cholesky(factor @ factor.T / n + np.eye(n))
    arrays = root, random.standard_normal((batch, n)), g, random.uniform(0.5, 1.5, n)
    return dense_qps(arrays, (None, 0, None, None))


def small_qps():
    qps = [random_qp(seed, 10, 0, 8) for seed in range(64)]
    columns = zip(*[(np.linalg.cholesky(qp.Q), qp.q, qp.G, qp.h) for qp in qps], strict=True)
    return dense_qps([np.array(column) for column in columns], (0, 0, 0, 0))


def grid(side, dimensions):
    matrix = line = sparse.diags_array([-1.0, 2, -1], offsets=[-1, 0, 1], shape=(side, side))
    for _ in range(dimensions - 1):
        matrix = sparse.kronsum(matrix, line, "csr")
    return matrix


def linear_steps(matrix, count):
    """Apply the inverse of a positive definite matrix `count` times."""
    matrix = sparse.coo_array(sparse.csr_array(matrix))
    start, cotangent = np.random.default_rng(0).standard_normal((2, matrix.shape[0]))
    indices = torch.from_numpy(np.array([matrix.row, matrix.col], np.int64))

    def layer(values, u):
        if count == 1:
            return spsolve((indices, values), u)
        solve = factorized((indices, values))
        for _ in range(count):
            u = solve(u)
        return u

    def by_hand():
        lu = splu(matrix.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        states, v, of_values = [start], cotangent, 0
        while len(states) <= count:
            states.append(lu.solve(states[-1]))
        while len(states) > 1:
            v = lu.solve(v)
            of_values -= v[matrix.row] * states.pop()[matrix.col]
        return of_values, v

    return {"by hand": by_hand, "ours": through(layer, (matrix.data, start), cotangent)}


def scaled_cube(side=20):
    units = sparse.diags_array(np.random.default_rng(0).uniform(0.8, 1.25, side**3))
    return linear_steps(units @ grid(side, 3) @ units, 1)


def equilibrium(width=256, batch=128):
    random = np.random.default_rng(0)
    weights = random.standard_normal((width, width)) * 0.4 / np.sqrt(width)
    inputs, cotangent = random.standard_normal((2, batch, width))

    def fixed_point(update, now):
        before = now + 1
        while abs(now - before).max() > 1e-10:
            before, now = now, update(now)
        return now

    def settle(w, x):
        return fixed_point(lambda z: np.tanh(w @ z + x), 0 * x)

    def by_hand():
        z = np.array([settle(weights, x) for x in inputs])
        gain = 1 - z**2
        of_inputs = fixed_point(lambda u: gain * (u @ weights + cotangent), 0 * z)
        return of_inputs.T @ z, of_inputs

    layer = torch.vmap(implicit(timed(settle), lambda z, w, x: (w @ z + x).tanh() - z), (None, 0))
    return {"by hand": by_hand, "ours": through(layer, (weights, inputs), cotangent)}


def neural_ode(n=14):
    random, y, p = np.random.default_rng(0), ca.SX.sym("y", n), ca.SX.sym("p", n * n)
    ode = {"x": y, "p": p, "ode": ca.tanh(p.reshape((n, n)) @ y) - 0.5 * y}
    flow = ca.integrator("flow", "cvodes", ode, 0, 2, {"abstol": 1e-9, "reltol": 1e-9})
    weights, (start, cotangent) = (
        random.standard_normal(n * n) / np.sqrt(n),
        random.standard_normal((2, n)),
    )
    w, op = ca.MX.sym("w", n * n), from_casadi(flow)
    loss = ca.dot(cotangent, flow(x0=start, p=w)["xf"])
    both = ca.Function("both", [w], [loss, ca.gradient(loss, w)])
    ours = through(lambda w: op(x0=start, p=w)[0], [weights], cotangent)
    return {"by hand": lambda: [both(weights)[1].full().ravel()], "ours": ours}


JOBS = {
    "control, 504 variables, batch 64": lambda: control(42, 64),
    "control, 5,004 variables, batch 2": lambda: control(417, 2),
    "128 QPs of 50 variables": shared_qps,
    "64 QPs of 10 variables": small_qps,
    "50 heat steps, 4,096 unknowns": lambda: linear_steps(
        sparse.eye_array(4096) + grid(64, 2) / 2, 50
    ),
    "Poisson in 3D, 8,000 unknowns": scaled_cube,
    "equilibrium, width 256, batch 128": equilibrium,
    "CVODES, 196 parameters": neural_ode,
}


def times():
    rows = []
    for job, build in JOBS.items():
        steps = build()
        base = next(iter(steps))
        pairs = zip(steps["ours"](), map(np.asarray, steps[base]()), strict=True)
        error = max(np.linalg.norm(a.numpy() - b) / np.linalg.norm(b) for a, b in pairs)
        SOLVING.clear()
        seconds = interleaved(steps, rounds=7, clock=CLOCK)
        share = f"{sum(SOLVING) / 8 / seconds['ours']:.0%}" if SOLVING else ""
        moreau = seconds["Moreau"] / seconds[base] if "Moreau" in seconds else ""
        ratio = seconds["ours"] / seconds[base]
        rows.append((job, base, seconds[base] * 1e3, ratio, share, moreau, f"{error:.0e}"))
    header = ("job", "baseline", "ms", "ours", "in the solver", "Moreau", "gradients differ by")
    print_table("Forward plus backward, over the baseline's", header, rows)


def peak_growth(horizon, batch):
    control(10, 2)["ours"]()
    step, before = (
        control(horizon, batch)["ours"],
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    step()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024


def memory():
    rows = []
    for horizon, batch in ((42, 64), (417, 2), (1668, 2)):
        # A child of this process would start with its peak.
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            rows.append((12 * horizon, batch, pool.apply(peak_growth, (horizon, batch))))
    print_table(
        "The first control step's growth in peak memory", ("variables", "batch", "MiB"), rows
    )


def smallest():
    qp, nothing = random_qp(1), np.ones(1)
    steps = {
        "argmin": through(qp_layer(lambda *_: qp.x), qp[:6], np.ones(6)),
        "implicit": through(implicit(np.sqrt, lambda x, p: x * x - p), [2 * nothing], nothing),
    }
    rows = [(name, t * 1e3) for name, t in interleaved(steps, clock=CLOCK).items()]
    print_table("One tiny problem whose solver costs nothing", ("op", "ms"), rows)


if __name__ == "__main__":
    memory()
    smallest()
    times()
