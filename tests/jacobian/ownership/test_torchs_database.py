"""torch's own samples of every op and module, put between a parameter and per-row losses."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from gradwright import jacobian
from tests.jacobian.reference import as_matrix, loop_rows

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SAMPLES, MOST_ELEMENTS = 6, 2000


def through_parameters(tree):
    """Multiply each floating-point tensor by a parameter that is repeated along each dimension."""
    gains = []

    def gained(x):
        if x.dtype != torch.float64 or x.layout != torch.strided or not x.requires_grad:
            return x
        x = x.detach()
        for dim in range(max(1, x.ndim)):
            gains.append(nn.Parameter(torch.ones_like(x.narrow(dim, 0, 1) if x.numel() > 1 else x)))
            x = x * gains[-1]
        return x

    return tree_map_only(torch.Tensor, gained, tree), gains


def compared(outputs, inputs):
    """Take the slices along each dimension as objectives, and count the comparisons made."""
    count = 0
    for y in tree_leaves(outputs):
        usable = isinstance(y, torch.Tensor) and y.requires_grad and y.dtype == torch.float64
        if not usable or y.layout != torch.strided or not 0 < y.numel() <= MOST_ELEMENTS:
            continue
        y = y * torch.randn_like(y)
        for dim in (dim for dim, size in enumerate(y.shape) if 1 < size <= 12):
            losses = y.movedim(dim, 0).reshape(y.shape[dim], -1).sum(1)
            try:
                expected = as_matrix(loop_rows(losses, inputs))
            except RuntimeError:  # torch has no derivative here
                return count
            if expected.numel() and expected.isfinite().all():
                actual = as_matrix(jacobian.jac(losses, inputs, retain_graph=True))
                bound = 1e-9 * (1 + float(expected.abs().max()))
                torch.testing.assert_close(actual, expected, rtol=0, atol=bound)
                count += 1
    return count


def spread(samples):
    samples = list(itertools.islice(samples, 60))
    return samples[:: max(1, len(samples) // SAMPLES)]


def check_all(entries, check):
    failures, count = {}, 0
    for entry in entries:
        try:
            count += check(entry)
        except Exception as error:
            if "torch's derivative of" in str(error):  # The loop is no oracle there.
                continue
            failures[entry.name, getattr(entry, "variant_test_name", "")] = repr(error)[:200]
    assert not failures, "\n".join(map(str, failures.items()))
    return count


def differentiable_ops():
    from torch.testing._internal.common_methods_invocations import op_db

    ops = [
        op for op in op_db if op.supports_autograd and torch.float64 in op.supported_dtypes("cpu")
    ]
    # These read memory outside their argument, which the parameters do not cover.
    return [op for op in ops if not op.name.startswith("as_strided")]


@pytest.mark.parametrize("part", range(4))
def test_ops(part):
    def check(op):
        count = 0
        for sample in spread(op.sample_inputs("cpu", torch.float64, requires_grad=True)):
            (first, args, kwargs), gains = through_parameters(
                (sample.input, sample.args, sample.kwargs)
            )
            count += compared(op(first, *args, **kwargs), gains) if gains else 0
        return count

    assert check_all(differentiable_ops()[part::4], check) > 300


def test_ops_on_the_parameters_themselves():
    """The whole output is one objective, as a penalty is, and then each slice is."""

    def check(op):
        count = 0
        for sample in spread(op.sample_inputs("cpu", torch.float64, requires_grad=True)):
            tensors = tree_leaves((sample.input, sample.args, sample.kwargs))
            inputs = [x for x in tensors if isinstance(x, torch.Tensor) and x.requires_grad]
            inputs = list({id(x): x for x in inputs if x.layout == torch.strided}.values())
            if inputs and all(x.dtype == torch.float64 for x in inputs):
                outputs = op(sample.input, *sample.args, **sample.kwargs)
                wholes = tree_map_only(torch.Tensor, first_of_twelve, outputs)
                count += compared([outputs, wholes], inputs)
        return count

    def first_of_twelve(y):
        if y.layout != torch.strided or y.dtype != torch.float64:
            return None
        return torch.cat([(y * torch.randn_like(y)).sum()[None], y.new_zeros(11)])

    assert check_all(differentiable_ops(), check) > 1000


def test_modules():
    from torch.testing._internal.common_modules import module_db

    def check(info):
        count = 0
        for training in (True, False) if info.train_and_eval_differ else (True,):
            samples = info.module_inputs_func(info, "cpu", torch.float64, True, training)
            for sample in spread(s for s in samples if s.forward_input is not None):
                made, called = sample.constructor_input, sample.forward_input
                module = info.module_cls(*made.args, **made.kwargs).double().train(training)
                (args, kwargs), gains = through_parameters((called.args, called.kwargs))
                outputs = module(*args, **kwargs)
                inputs = [p for p in (*gains, *module.parameters()) if p.requires_grad]
                count += compared(outputs, inputs) if inputs else 0
        return count

    assert check_all(module_db, check) > 300
