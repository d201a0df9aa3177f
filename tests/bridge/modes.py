"""Every way of taking a Jacobian or Hessian of `f: Tensor -> Tensor`."""

import torch
from torch import func
from torch.autograd import forward_ad, functional, grad
from torch.utils.checkpoint import checkpoint


def _basis(t):
    return torch.eye(t.numel()).to(t).reshape(-1, *t.shape)


def _batched(f, x, create_graph=False):
    x = x if x.requires_grad else x.clone().requires_grad_()
    y = f(x)
    (rows,) = grad(y, x, _basis(y), is_grads_batched=True, create_graph=create_graph)
    return rows.reshape(*y.shape, *x.shape)


def _columns(push, x):
    columns = torch.stack([push(t) for t in _basis(x)], dim=-1)
    return columns.reshape(*columns.shape[:-1], *x.shape)


def _dual(f, x):
    def push(t):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, t))).tangent

    return _columns(push, x)


def _vmap_of_grad(f, x):
    x = x.clone().requires_grad_()
    y = f(x)
    rows = func.vmap(lambda v: grad(y, x, v, retain_graph=True)[0])(_basis(y))
    return rows.reshape(*y.shape, *x.shape)


JACOBIANS = {
    "backward": functional.jacobian,
    "create_graph": lambda f, x: functional.jacobian(f, x, create_graph=True),
    "is_grads_batched": _batched,
    "vmap of grad": _vmap_of_grad,
    "dual": _dual,
    "batched dual": lambda f, x: functional.jacobian(f, x, vectorize=True, strategy="forward-mode"),
    "double backward": lambda f, x: _columns(lambda t: functional.jvp(f, x, t)[1], x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "vmap of jacrev": lambda f, x: func.vmap(func.jacrev(f))(torch.stack([x + 0.1, x]))[1],
    "vmap of jacfwd": lambda f, x: func.vmap(func.jacfwd(f))(torch.stack([x + 0.1, x]))[1],
    "jacrev of vmap": lambda f, x: func.jacrev(
        lambda x: func.vmap(f)(torch.stack([x + 0.1, x]))[1]
    )(x),
    "jacfwd of vmap": lambda f, x: func.jacfwd(
        lambda x: func.vmap(f)(torch.stack([x + 0.1, x]))[1]
    )(x),
    "batched of vmap": lambda f, x: _batched(
        lambda x: func.vmap(f)(torch.stack([x + 0.1, x]))[1], x
    ),
    "checkpoint": lambda f, x: _batched(lambda x: checkpoint(f, x, use_reentrant=False), x),
}

HESSIANS = {
    "backward": lambda f, x: functional.jacobian(lambda x: JACOBIANS["create_graph"](f, x), x),
    "batched": lambda f, x: _batched(lambda x: _batched(f, x, create_graph=True), x),
    "rev of rev": lambda f, x: func.jacrev(func.jacrev(f))(x),
    "fwd of rev": lambda f, x: func.jacfwd(func.jacrev(f))(x),
    "rev of fwd": lambda f, x: func.jacrev(func.jacfwd(f))(x),
    "fwd of fwd": lambda f, x: func.jacfwd(func.jacfwd(f))(x),
    "backward of dual": lambda f, x: functional.jacobian(lambda x: _dual(f, x), x),
}
