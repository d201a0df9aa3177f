"""The table of ops against finite differences, on torch's own database of ops."""

import pytest
import torch

from gradwright import safe
from gradwright.safe._shared.graph import walk
from gradwright.safe._shared.nests import leaves
from gradwright.safe._shared.ops.table import DETACHED, OPS
from tests.shared.orders import first_wrong_order, torch_gradients

# Finite differences say nothing about these ops' samples.
NO_ORACLE = {
    "the result or an operand has low precision": "bfloat16 half float cfloat chalf cov",
    "the sample reads outside its own elements": "as_strided.partial_views",
    "the value is NaN, or the point is a kink": "__rpow__ linalg.norm.subgradients_at_zero "
    "special.i1e",
    "the labels are differentiated": "nn.functional.cosine_embedding_loss "
    "nn.functional.hinge_embedding_loss",
}


def corrected_gradients(y, inputs):
    return [None if g is None else g.to_dense() for g in safe.grad(y, inputs)]


def test_each_op_in_the_table_has_a_node_in_torch():
    known = {name.rstrip("0123456789") for name in dir(torch._C._functions)}
    added_later = {"AminmaxBackward"} if torch.__version__ < "2.13" else set()
    if torch.__version__ < "2.16":
        added_later |= {"SpecialBesselJ1Backward", "SpecialModifiedBesselI1Backward"}
    assert {name.rstrip("0123456789") for name in OPS} - known <= added_later


def claimed_order(function, point):
    """The highest order at which the table holds all of the function's nodes to be right."""
    results = leaves(function(*(x.detach().requires_grad_() for x in point)))
    nodes = walk(y.grad_fn for y in results if torch.is_tensor(y))
    return min([3, *(OPS[node.name()].right_to for node in nodes if node.name() in OPS)])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_op_is_right_to_the_tables_order_and_right_or_refused_beyond():
    from tests.shared import opinfo  # Importing the database takes seconds.

    excused = " ".join(NO_ORACLE.values()).split()
    wrong, compared = [], 0
    for name in opinfo.OPS:
        for description, *sample in () if name in excused else opinfo.cases(name, count=6):
            try:
                if (claimed := claimed_order(*sample)) < 3:
                    order = first_wrong_order(*sample, claimed)
                    wrong += [f"{name} uncorrected at order {order}: {description}"] * bool(order)
                order = first_wrong_order(*sample, 3, corrected_gradients, {2: torch_gradients})
            except RuntimeError:
                continue
            compared += 1
            wrong += [f"{name} at order {order}: {description}"] * bool(order)
    assert not wrong, "\n".join(wrong)
    assert compared > 2000


def test_the_special_functions_without_a_graph_are_those_listed():
    x, found = torch.full((2,), 0.5, requires_grad=True), set()
    for function in (getattr(torch.special, name) for name in torch.special.__all__):
        for args in ([x], [x, 3]):
            try:
                has_graph = function(*args).requires_grad
            except (TypeError, IndexError, RuntimeError):
                continue
            found |= set() if has_graph else {function}
    assert found <= DETACHED
    assert torch.special.airy_ai in DETACHED
    assert (torch.special.bessel_y1 in DETACHED) == (torch.special.bessel_y1 in found)
