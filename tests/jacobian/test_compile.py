"""`jacobian.compile` against the loop over rows of the uncompiled model."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradwright import jacobian
from gradwright.jacobian._shared.graph import walk
from gradwright.jacobian.aggregation import UPGrad
from tests.jacobian.reference import FAST, as_matrix, assert_exact, assert_near, loop_rows

BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Counting:
    """A back end that lists the graphs that it is given."""

    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(8))
        self.qkv, self.up, self.gate = nn.Linear(8, 24), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, h):
        x = self.gain * (h * (h.square().mean(-1, keepdim=True) + 1).rsqrt())
        q, k, v = self.qkv(x).view(len(h), -1, 3, 2, 4).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q.sin(), k, v, is_causal=True)
        h = h + mixed.transpose(1, 2).reshape(h.shape)
        return h + F.silu(self.gate(h)) * self.up(h)


class Decoder(nn.Module):
    """Its head is tied to its embedding. `call` runs a block."""

    def __init__(self, call=lambda block, h: block(h)):
        super().__init__()
        self.embed, self.call = nn.Embedding(11, 8), call
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, tokens):
        h = self.embed(tokens)
        for block in self.blocks:
            h = self.call(block, h)
        logits = F.linear(h.tanh(), self.embed.weight)[:, :-1].flatten(0, 1)
        each = F.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none")
        return each.view(len(tokens), -1).mean(1)


class Adapted(nn.Linear):
    """A frozen layer with a trainable one of low rank beside it."""

    def __init__(self):
        super().__init__(8, 8)
        self.requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(2, 8)), nn.Parameter(torch.randn(8, 2))

    def forward(self, h):
        return super().forward(h) + 0.1 * (h @ self.down.T @ self.up.T)


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return 2 * g


def with_a_break(block, h):
    torch._dynamo.graph_break()
    return block(h)


def in_place(block, h):
    h = block(h).sin() * 2
    h[:, 0] += 1
    return h.relu_().cos() + h


def tokens(count=5, length=4):
    return torch.randint(11, (count, length))


def assert_like_eager(model, compiled, x):
    """Return the paths that were taken."""
    params = [p for p in model.parameters() if p.requires_grad]
    return assert_exact(compiled(x), params, expected=loop_rows(model(x), params))


CALLS = {
    "plain": lambda block, h: block(h),
    "graph break": with_a_break,
    "checkpoint": lambda block, h: checkpoint(block, h, use_reentrant=False),
    "block used twice": lambda block, h: block(block(h).tanh()),
    "in place": in_place,
    "custom Function": lambda block, h: Twice.apply(block(h).sin()).cos() * h,
    "samples in dim 1": lambda block, h: block(h.transpose(0, 1).cumsum(0).sin().transpose(0, 1)),
    "several results": lambda block, h: (
        block(h.sin() * 2).exp().sort(-1).values.cos() * sum(h.sin().unbind(1))[:, None]
    ),
    "indexed": lambda block, h: block(h)[torch.arange(len(h) - 1, -1, -1)].sin().flip(0) * h,
}


@pytest.mark.sweep
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("call", CALLS)
def test_a_compiled_model_keeps_the_fast_path(call, backend):
    model, x = Decoder(CALLS[call]).double(), tokens()
    compiled = jacobian.compile(model, backend=backend)
    assert assert_like_eager(model, compiled, x) <= FAST
    routes = jacobian.explain(losses := compiled(x), model)
    is_proved = all("proved" in route.reason for route in routes)
    assert is_proved == (call not in ("custom Function", "in place"))
    assert sum(node.name() == "CompiledFunctionBackward" for node in walk([losses.grad_fn])) > 5


@pytest.mark.parametrize("backend", BACKENDS)
def test_adapters_and_two_calls(backend):
    model = Decoder().requires_grad_(False)
    for block in model.blocks:
        block.up = Adapted()
    compiled = jacobian.compile(model.double(), backend=backend)
    params, (a, b) = [p for p in model.parameters() if p.requires_grad], (tokens(), tokens())
    expected = loop_rows(model(a) - model(b), params)
    assert assert_exact(compiled(a) - compiled(b), params, expected=expected) <= FAST


@pytest.mark.sweep
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("call", ["plain", "checkpoint"])
def test_batches_and_lengths_may_vary(call, backend):
    model = Decoder(CALLS[call]).double()
    compiled = jacobian.compile(model, backend=backend, dynamic=True)
    for x in (tokens(5, 6), tokens(3, 7)):
        assert assert_like_eager(model, compiled, x) <= FAST


def test_a_compiled_block_may_be_inside_a_checkpoint():
    model = Decoder().double()
    twin = copy.copy(model)
    blocks = {block: jacobian.compile(block, backend="aot_eager") for block in model.blocks}
    twin.call = lambda block, h: checkpoint(blocks[block], h, use_reentrant=False)
    assert assert_like_eager(model, twin, tokens()) <= FAST


def test_layers_share_their_pieces_and_sizes_compile_twice_at_most():
    model, backend, counts = Decoder().double(), Counting(), []
    compiled = jacobian.compile(model, backend=backend)
    for size in (5, 5, 6, 7, 3, 5):
        assert assert_like_eager(model, compiled, tokens(size)) <= FAST
        counts.append(len(backend.graphs))
    assert counts[0] == counts[1] < counts[2] == counts[-1]
    assert sum("attention" in graph.code for graph in backend.graphs) <= 4


def test_it_is_an_ordinary_compiled_module_otherwise():
    model, backend, x = Decoder().double(), Counting(), tokens()
    compiled = jacobian.compile(model, backend=backend)
    assert list(compiled.state_dict()) == list(torch.compile(model).state_dict())
    with torch.no_grad():
        assert_close(compiled(x), model(x))
    assert len(backend.graphs) == 1
    compiled(x).sum().backward()
    params = list(model.parameters())
    assert_close([p.grad for p in params], torch.autograd.grad(model(x).sum(), params))


def test_a_compiled_module_can_be_copied_and_stored():
    compiled = jacobian.compile(nn.Sequential(nn.Linear(3, 3), nn.Tanh()), backend="aot_eager")
    x = torch.randn(2, 3)
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert_close(twin(x), compiled(x))


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(inside):
    model, x = Decoder(), tokens()
    narrow = torch.autocast("cpu", torch.bfloat16)

    def losses(x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x)

    compiled = jacobian.compile(losses if inside else model, backend="aot_eager")
    found = compiled(x) if inside else narrow(compiled)(x)
    assert all("proved" in route.reason for route in jacobian.explain(found, model))
    matrix = as_matrix(loop_rows(losses(x), list(model.parameters())))
    assert_near(jacobian.gramian(found, model), matrix @ matrix.T, 2e-2)


@pytest.mark.filterwarnings("ignore::gradwright.jacobian.SlowJacobianWarning")
def test_samples_that_mix_in_a_piece_take_the_slow_path():
    model, x = Decoder(lambda block, h: block(h).sin().softmax(0) * h).double(), tokens(12)
    compiled = jacobian.compile(model, backend="aot_eager")
    assert not assert_like_eager(model, compiled, x) <= FAST
    assert "softmax combines different samples" in str(jacobian.explain(compiled(x), model))


def test_the_same_shapes_with_other_ops_are_not_taken_for_each_other():
    layer, x = nn.Linear(4, 4).double(), torch.randn(4, 4, dtype=torch.float64)
    for dim in (1, 0):
        compiled = jacobian.compile(lambda d: layer(x).sin().softmax(d), backend="aot_eager")
        expected = loop_rows(layer(x).sin().softmax(dim)[:, 0], [layer.weight])
        assert_exact(compiled(dim)[:, 0], [layer.weight], expected=expected)


def test_a_returned_intermediate_can_be_differentiated_at():
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)

    @jacobian.compile(backend="aot_eager")
    def step(x):
        features = layer(x).sin().exp()
        return features.square().cos().sum(0), features

    losses, h = step(x)
    assert_close(jacobian.jac(losses, h)[0].sum(0), -2 * h * h.square().sin())


@pytest.mark.parametrize("compiler", [torch.compile, jacobian.compile])
def test_dynamo_does_not_trace_into_the_package(compiler):
    model, x, backend, method = Decoder().double(), tokens(), Counting(), UPGrad()

    def step(x):
        losses = model(x)
        linear = jacobian.linearize(losses, model)
        norms = jacobian.row_norms(losses, model), linear.row_norms(), method(linear.gramian() * 1)
        return jacobian.aggregate_backward(losses, method, inputs=model), norms

    wanted = step(x)
    assert_close(compiler(step, backend=backend)(x), wanted)
    traces = [node.stack_trace or "" for graph in backend.graphs for node in graph.graph.nodes]
    assert traces
    assert not [trace for trace in traces if "gradwright/jacobian" in trace]


def test_bad_options_are_refused_at_once():
    with pytest.raises(RuntimeError, match="mode"):
        jacobian.compile(torch.sin, mode="fastest")
    with pytest.raises(ValueError, match="not both"):
        jacobian.compile(torch.sin, mode="default", options={})


WRITES = {
    "data": lambda norm, h: norm.running_mean.data.add_(1),
    "foreach": lambda norm, h: torch._foreach_add_([norm.running_mean], 1.0),
    "norm": lambda norm, h: norm(h),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_that_no_counter_shows_keeps_its_place(write):
    def losses_of(model, x):
        first, norm, last = model
        h = first(x)
        before = (h - norm.running_mean).tanh().sin()
        WRITES[write](norm, h)
        return last(before + norm.running_mean).square().sum(1)

    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).double()
    twin, x = copy.deepcopy(model), torch.randn(5, 3).double()
    expected = loop_rows(losses_of(twin, x), list(twin.parameters()))
    losses = jacobian.compile(losses_of, backend="aot_eager")(model, x)
    assert assert_exact(losses, model.parameters(), expected=expected) <= FAST | {"unused"}
    assert_close(model.state_dict(), twin.state_dict())


def test_weights_that_are_computed_outside_keep_the_fast_path():
    def losses_of(weights, x):
        return F.linear(F.linear(x, weights[0]).sin().cos(), weights[1]).sin().sum(1)

    params = [nn.Parameter(torch.randn(4, 4).double()) for _ in range(2)]
    weights, x = [params[0].T, params[1].tril() * 2], torch.randn(5, 4).double()
    losses = jacobian.compile(losses_of, backend="aot_eager")(weights, x)
    assert assert_exact(losses, params, expected=loop_rows(losses_of(weights, x), params)) <= FAST


@pytest.mark.parametrize("sign", [1, -1])
def test_cond(sign):
    def call(block, h):
        one, other = torch.cond(
            torch.tensor(sign) * h.square().sum() > 0,
            lambda h: (h.sin(), h.exp()),
            lambda h: (h.cos(), h.tanh()),
            (h,),
        )
        return block(one * other)

    def plain(block, h):
        return block(h.sin() * h.exp() if sign > 0 else h.cos() * h.tanh())

    model, x = Decoder(plain).double(), tokens()
    expected = loop_rows(model(x), params := list(model.parameters()))
    model.call = call
    assert_exact(jacobian.compile(model, backend="aot_eager")(x), params, expected=expected)


def test_a_saved_jacobian_matches_whether_the_model_was_compiled_or_not():
    model, x = Decoder().double(), tokens()
    compiled = jacobian.compile(model, backend="aot_eager")
    saved = pickle.loads(pickle.dumps(jacobian.linearize(compiled(x), compiled)))
    matrix = as_matrix(loop_rows(model(x), list(model.parameters())))
    assert_near(jacobian.linearize(model(x), model).gramian(saved), matrix @ matrix.T)


def test_checkpointed_blocks_share_their_code_though_only_one_is_given_a_leaf():
    blocks, h = nn.Sequential(Block(), Block()).double(), torch.randn(5, 4, 8).double()
    expected = loop_rows(blocks(h).sum((1, 2)), params := list(blocks.parameters()))
    h.requires_grad_()
    for block in blocks:
        h = checkpoint(jacobian.compile(block, backend="aot_eager"), h, use_reentrant=False)
    assert assert_exact(h.sum((1, 2)), params, expected=expected) <= FAST
