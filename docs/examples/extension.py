"""Build a C++ extension on the engine's headers, and find a Hessian's largest eigenvalue with it.

It needs a C++20 compiler, and ninja on PATH.

Usage: python extension.py
"""

from pathlib import Path

import torch
from torch.utils.cpp_extension import load

from gradwright import engine

extension = load(
    name="sharpness",
    sources=[str(Path(__file__).with_suffix(".cpp"))],
    extra_include_paths=[engine.get_include()],
    extra_cflags=["-std=c++20", "-DNDEBUG", "-fvisibility=hidden"],
)

w = torch.linspace(-1, 1, 5, dtype=torch.float64, requires_grad=True)
(gradient,) = torch.autograd.grad(w.cumsum(0).cosh().sum(), w, create_graph=True)
(hessian,) = torch.autograd.grad(gradient, w, torch.eye(5).to(w), True, is_grads_batched=True)
print(f"power iteration: {extension.dominant_eigenvalue(gradient, w, 100):.8f}")
print(f"dense: {torch.linalg.eigvalsh(hessian)[-1]:.8f}")
