"""The samples of torch's own database of ops, as functions of their differentiable tensors."""

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_unflatten

OPS = {
    op.full_name: op
    for op in op_db
    if op.supports_autograd and torch.float64 in op.supported_backward_dtypes("cpu")
}


def _as_function(op, leaves, spec, varying):
    def function(*tensors):
        given = dict(zip(varying, tensors, strict=True))
        fixed = (
            x.detach().clone() if torch.is_tensor(x) and x.requires_grad else x for x in leaves
        )
        first, args, kwargs = tree_unflatten([given.get(i, x) for i, x in enumerate(fixed)], spec)
        # The wrapper keeps a perturbed input symmetric or triangular, where the op needs that.
        return op.gradcheck_wrapper(op.get_op(), first, *args, **kwargs)

    return function, [leaves[i].detach() for i in varying]


def cases(name, count):
    """Up to `count` samples, spread over the op's list, as `(description, function, point)`.

    The first sample that has several differentiable tensors also comes with each of them alone.
    """
    op, samples = OPS[name], []
    for sample in op.sample_inputs("cpu", torch.float64, requires_grad=True):
        leaves, spec = tree_flatten((sample.input, sample.args, sample.kwargs))
        varying = [i for i, x in enumerate(leaves) if torch.is_tensor(x) and x.requires_grad]
        if all(leaves[i].layout == torch.strided for i in varying) and (
            1 < sum(leaves[i].numel() for i in varying) < 3000
        ):
            after = sample.output_process_fn_grad
            samples.append((sample.summary(), leaves, spec, varying, after))
    chosen = samples[:: -max(1, -(-len(samples) // count))]
    widest = max(chosen, key=lambda sample: len(sample[3]), default=None)
    for sample in chosen:
        summary, leaves, spec, varying, after = sample
        alone = [[i] for i in varying[:4]] if sample is widest and len(varying) > 1 else []
        for subset in [varying, *alone]:
            function, point = _as_function(op, leaves, spec, subset)
            yield f"{summary} by {subset}", lambda *x, f=function, g=after: g(f(*x)), point
