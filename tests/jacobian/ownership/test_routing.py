"""Indices, masks, slices and concatenation prove who owns what, with no measuring."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from gradwright import jacobian
from gradwright.jacobian._graph import labels
from gradwright.jacobian._ownership.arrangement import Units, arrangements
from tests.jacobian.reference import assert_exact, assert_proved, counting_passes, per_sample

pytestmark = pytest.mark.usefixtures("in_float64")

B = 12


@pytest.fixture
def model(in_float64):
    return nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 4))


def one_hot(domain):
    return F.one_hot(domain, 4).T.double()


GROUPINGS = {
    "vector times one-hot": lambda each, d: each @ one_hot(d).T,
    "one-hot times column": lambda each, d: one_hot(d) @ each[:, None],
    "einsum": lambda each, d: torch.einsum("n,kn->k", each, one_hot(d)),
    "scatter_reduce": lambda each, d: torch.zeros(4).scatter_reduce(0, d, each, "mean"),
    "mask as index": lambda each, d: [each[d == k].mean() for k in range(4)],
    "stacked": lambda each, d: torch.stack([each[d == k].sum() for k in range(4)]),
    "masked_select": lambda each, d: [each.masked_select(d == k).sum() for k in range(4)],
    "product": lambda each, d: [(each * (d == k)).sum() / 3 for k in range(4)],
    "where": lambda each, d: [each.where(d == k, 0).sum() for k in range(4)],
    "masked_fill": lambda each, d: [each.masked_fill(d != k, 0).sum() for k in range(4)],
    "dot": lambda each, d: [row @ each for row in one_hot(d)],
    "matrix": lambda each, d: one_hot(d) @ each,
    "broadcast": lambda each, d: (one_hot(d) * each).sum(1),
    "index_add": lambda each, d: torch.zeros(4).index_add(0, d, each),
    "scatter_add": lambda each, d: torch.zeros(4).scatter_add(0, d, each),
    "index_put": lambda each, d: torch.zeros(4).index_put((d,), each, accumulate=True),
    "slices": lambda each, d: [each[:1].sum(), each[1:8].mean(), each[9:].sum()],
    "chunks": lambda each, d: [part.mean() for part in each.chunk(3)],
    "unbound": lambda each, d: list(each),
    "selected": lambda each, d: [each[at] for at in range(B)],
    "hardest": lambda each, d: each.topk(5).values,
    "sorted": lambda each, d: each.sort().values,
    "kept": lambda each, d: each[d > 0],
    "reversed": lambda each, d: each.flip(0).roll(2, 0),
}


@pytest.mark.parametrize("name", GROUPINGS)
def test_groupings_of_per_sample_losses_take_one_pass(name, model):
    for _ in range(2):  # The second has the same structure, and other data.
        domain = torch.randperm(B) % 4
        losses = GROUPINGS[name](per_sample(model(torch.randn(B, 2, 3))), domain)
        assert_proved(losses, model.parameters())
    with counting_passes() as passes:
        jacobian.gramian(losses)
    assert len(passes) == 1


@pytest.mark.parametrize("name", ["mask as index", "product", "matrix"])
def test_groups_that_overlap_are_mixes_of_the_samples(name, model):
    each, domain = per_sample(model(torch.randn(B, 3))), torch.arange(B) % 4
    members = one_hot(domain)
    members[0, 1] = 1
    losses = {
        "mask as index": [each[row > 0].mean() for row in members],
        "product": [(each * row).sum() for row in members],
        "matrix": members @ each,
    }[name]
    assert_proved(losses, model.parameters())
    assert all(f"the {B} terms" in route.reason for route in jacobian.explain(losses))


def test_the_last_token_of_each_sequence(model):
    hidden = model(torch.randn(B, 5, 3))
    assert_proved(per_sample(hidden[torch.arange(B), torch.randint(5, (B,))]), model.parameters())


def test_two_views_in_one_batch(model):
    first, second = model(torch.randn(2 * B, 3)).chunk(2)
    assert_proved(per_sample(first * second), model.parameters())


def test_graphs_of_different_sizes_pooled_by_index(model):
    graph = torch.arange(B).repeat_interleave(torch.arange(B) % 5 + 1)
    nodes = model(torch.randn(len(graph), 3))
    neighbour = torch.searchsorted(graph, graph)
    nodes = nodes + torch.zeros_like(nodes).index_add(0, neighbour, nodes[neighbour].sin())
    assert_proved(per_sample(torch.zeros(B, 4).index_add(0, graph, nodes)), model.parameters())


@pytest.mark.parametrize("sliced", [lambda w, k: w[k], lambda w, k: w.mT.unbind()[k].T])
def test_experts_in_a_stacked_weight_stay_in_factors(sliced):
    router, stack = nn.Linear(24, 4), nn.Parameter(torch.randn(5, 24, 24) / 5)
    tokens = nn.Linear(3, 24)(torch.randn(B * 3, 3))
    gates, chosen = router(tokens).softmax(1).topk(2)
    out = torch.zeros_like(tokens)
    for expert in range(5):
        token, rank = torch.where(chosen == expert)
        out.index_add_(
            0, token, F.linear(tokens[token], sliced(stack, expert)) * gates[token, rank, None]
        )
    losses = per_sample(out.view(B, -1))
    assert_proved(losses, [stack, *router.parameters()])
    assert jacobian.explain(losses, [stack])[0].path == "factors"


@pytest.mark.parametrize(
    "parts", [lambda w: (w[:5], w[3:8]), lambda w: (w[:5], w.T[:5].T), lambda w: (w[2:7], w)]
)
def test_slices_of_a_weight_that_overlap_are_added_up(parts):
    weight, x = nn.Parameter(torch.randn(8, 8)), torch.randn(B, 8)
    losses = sum(per_sample(F.linear(x[:, : part.shape[1]], part)) for part in parts(weight))
    assert assert_proved(losses, [weight]) == {"pushed"}


@pytest.mark.parametrize("combine", [torch.stack, list])
@pytest.mark.real_device
def test_a_call_for_each_sample_takes_one_pass(model, combine, finish):
    losses = combine([finish(model(torch.randn(1 + at % 3, 3)).square().mean()) for at in range(B)])
    assert assert_exact(losses, model.parameters()) <= {"factors", "rows"}
    with counting_passes() as passes:
        jacobian.gramian(losses)
    assert len(passes) <= 3


def test_a_call_for_each_unbatched_sample():
    weight, norm = nn.Parameter(torch.randn(6, 6)), nn.LayerNorm(6)
    losses = torch.stack([norm(weight @ torch.randn(6)).sin().sum() for _ in range(B)])
    assert_proved(losses, [weight, *norm.parameters()])


@pytest.mark.parametrize(
    "joined",
    [list, lambda ys: [ys[0], ys[1][:, :3]], lambda ys: torch.cat([y.flatten() for y in ys])],
)
def test_matrices_from_several_batches_take_a_pass_for_each_column(model, joined):
    outputs = joined([model(torch.randn(7, 3)), model(torch.randn(5, 3))])
    assert_proved(outputs, model.parameters())
    with counting_passes() as passes:
        jacobian.gramian(outputs)
    assert len(passes) == 4


def test_one_objective_that_owns_most_units_does_not_pad_the_others(model):
    owners = torch.cat([torch.zeros(4000, dtype=torch.long), torch.arange(B)]).cpu()
    units = Units((len(owners), 1), (0,))
    found = arrangements(units, range(B), labels.Labels(1, owners), B)
    assert sum(arrange(torch.ones(units.view)).numel() for arrange in found) == len(owners)
    each = per_sample(model(torch.randn(len(owners), 3)))
    assert_proved(torch.zeros(B).index_add(0, owners.to(each.device), each), model.parameters())


@given(st.data())
def test_labels_are_carried_as_the_elements_are(data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    grid_shape = [data.draw(st.sampled_from([1, size])) for size in shape]
    values = st.lists(
        st.integers(-1, 3),
        min_size=torch.Size(grid_shape).numel(),
        max_size=torch.Size(grid_shape).numel(),
    )
    grid = torch.tensor(data.draw(values), device="cpu").view(grid_shape)
    found, whole = labels.from_grid(grid, shape), grid.expand(shape)
    assert torch.equal(found.first(whole.numel()), whole.flatten())

    reshaped = whole.reshape(shape[::-1])
    order = data.draw(st.permutations(range(len(shape))))
    moved = reshaped.permute(order)
    dims = [order.index(dim) for dim in range(len(shape))]
    carried = labels.carried(found, reshaped.shape, moved.shape, dims)
    assert torch.equal(carried.first(whole.numel()), moved.flatten())


ON_SCALARS = {
    "gather": lambda each: [loss.gather(0, torch.tensor([0, 0])) for loss in each],
    "masked_select": lambda each: [loss.masked_select(loss > 0) for loss in each],
    "scatter": lambda each: sum(
        torch.zeros(B).scatter(0, torch.tensor(at), loss) for at, loss in enumerate(each)
    ),
    "index_copy": lambda each: sum(
        torch.zeros(B).index_copy(0, torch.tensor([at]), loss) for at, loss in enumerate(each)
    ),
}


@pytest.mark.parametrize("name", ON_SCALARS)
def test_indexing_ops_on_tensors_without_dimensions(name, model):
    assert_exact(ON_SCALARS[name](per_sample(model(torch.randn(B, 3)))), model.parameters())


def test_an_assignment_through_a_mask_that_selects_nothing(model):
    y = model(torch.randn(B, 3))
    assigned = y.index_put((torch.zeros(B, dtype=torch.bool),), y[0].sin(), accumulate=True)
    assert_exact(per_sample(assigned), model.parameters())
