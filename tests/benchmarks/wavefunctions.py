"""`forward_laplacian` in many dimensions, beside the usual loop and folx.

Run: python -m tests.benchmarks.wavefunctions
"""

import time
from functools import partial

import folx
import jax
import jax.numpy as jnp
import numpy as np
import torch

from gradwright import safe
from tests.benchmarks.safe import looped_laplacian
from tests.benchmarks.timing import interleaved, print_table

# Each model is written once, for `xp` being torch or jax.numpy, and takes any leading dims.


def slater(xp, weights, x):
    """log |ψ| from a stream for each electron, a stream for each pair, and one determinant."""
    r = x.reshape(*x.shape[:-1], -1, 3)
    offsets = r[..., None, :] - r[..., None, :, :]
    pair = xp.concatenate([offsets, xp.sqrt(1 + (offsets**2).sum(-1)[..., None])], -1)
    single = r
    for own, shared, mixing, from_pairs in zip(*(weights[i:12:4] for i in range(4)), strict=True):
        pair = xp.tanh(pair @ mixing)
        context = (single.mean(-2) @ shared)[..., None, :]
        single = xp.tanh(single @ own + context + pair.mean(-2) @ from_pairs)
    return xp.linalg.slogdet(single @ weights[12])[1]


def slater_shapes(electrons):
    layers = [[(s, 64), (s, 64), (p, 16), (16, 64)] for s, p in [(3, 4), (64, 16), (64, 16)]]
    return [*(shape for layer in layers for shape in layer), (64, electrons)]


def mlp(xp, weights, x):
    for weight in weights[:-1]:
        x = xp.tanh(x @ weight)
    return (x @ weights[-1])[..., 0]


def nodes(xp, weights, x):
    return mlp(xp, weights, x.reshape(*x.shape[:-1], -1, 3)).sum(-1)


CASES = {
    "10 electrons": (slater, slater_shapes(10), (32, 30)),
    "30 electrons": (slater, slater_shapes(30), (4, 90)),
    "a sum over 100 nodes": (nodes, [(3, 32), (32, 32), (32, 1)], (8, 300)),
    "an MLP on 1,000 inputs": (mlp, [(1000, 128), (128, 128), (128, 128), (128, 1)], (48, 1000)),
}


def time_case(name, model, shapes, size):
    weights, x = [torch.randn(s) / s[0] ** 0.5 for s in shapes], torch.randn(size)
    f, points = partial(model, torch, weights), jnp.asarray(x.numpy())
    in_jax = partial(model, jnp, [jnp.asarray(w.numpy()) for w in weights])
    by_folx = jax.jit(jax.vmap(lambda p: folx.forward_laplacian(in_jax, 6)(p).laplacian))
    start = time.perf_counter()
    by_folx(points).block_until_ready()
    compiling = time.perf_counter() - start
    ways = {
        "loop": lambda: looped_laplacian(f(x.requires_grad_()), x, create_graph=False),
        "folx": lambda: np.asarray(by_folx(points)),
        "ours": torch.no_grad()(lambda: safe.forward_laplacian(f, x)[2]),
    }
    for way in ways.values():
        np.testing.assert_allclose(way(), ways["ours"](), rtol=1e-6)
    t = interleaved(ways, rounds=7)
    return [name, t["ours"] * 1e3, t["ours"] / t["loop"], t["ours"] / t["folx"], compiling]


def main():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    jax.config.update("jax_enable_x64", True)
    print_table(
        "Safe: Laplacians in many dimensions, in float64 and without a graph",
        ["model", "forward_laplacian (ms)", "over the loop", "over folx", "folx compiles (s)"],
        [time_case(name, *case) for name, case in CASES.items()],
    )


if __name__ == "__main__":
    main()
