import _thread
import gc
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from gradwright.engine import Plan
from tests.engine.graphs import (
    CallsInBackward,
    NumpySquare,
    assert_identical,
    chain,
    leaf,
    reference,
)


def overwrite_a_row(a, b):
    result = a.clone()
    result[0].mul_(b[1])
    return result


OPS = [
    torch.add,
    torch.mul,
    torch.matmul,
    overwrite_a_row,
    lambda a, b: a - b.sum(0),
    lambda a, b: a / (1 + b * b),
    lambda a, b: a.tanh().t(),
    lambda a, b: a * b.detach(),
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, b: torch.cat([a, b]).split(3)[1],
    lambda a, b: a.double().softmax(1).float(),
    lambda a, b: a[[0, 0, 2]] + b.unbind()[2],
    lambda a, b: a.sort(1).values.relu_(),
]
index = st.integers(0, 99)


@given(
    program=st.lists(st.tuples(st.sampled_from(OPS), index, index), min_size=1, max_size=25),
    extra_outputs=st.lists(index, max_size=2),
    extra_inputs=st.lists(index, max_size=3),
    leaves=st.integers(1, 3),
    create_graph=st.booleans(),
)
def test_random_graphs_match_torch_bit_for_bit(
    backend, device, program, extra_outputs, extra_inputs, leaves, create_graph
):
    values = [leaf(3, 3, device=device) for _ in range(3)]
    for op, a, b in program:
        values.append(op(values[-1 - a % len(values)], values[-1 - b % len(values)]))
    outputs = [values[-1], *(values[i % len(values)] for i in extra_outputs)]
    inputs = [*values[:leaves], *(values[i % len(values)] for i in extra_inputs)]
    plan = Plan(outputs, inputs)
    for _ in range(2):
        cotangents = [torch.randn_like(y) for y in outputs]
        originals = [c.clone() for c in cotangents]
        gradients = plan.vjp(cotangents, create_graph)
        expected = reference(outputs, inputs, originals, create_graph=create_graph)
        assert_identical(gradients, expected)
        assert_identical(cotangents, originals)
        assert [g is not None and g.requires_grad for g in gradients] == [
            g is not None and g.requires_grad for g in expected
        ]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.TransformerEncoderLayer(8, 2, 16), (5, 2, 8)),
        (
            lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.MaxPool2d(2)),
            (2, 2, 5, 5),
        ),
        (lambda: nn.LSTM(3, 4), (5, 2, 3)),
    ],
)
@pytest.mark.parametrize("autocast", [False, True])
def test_real_layers_are_replayed_exactly(native, layer, shape, autocast):
    model, x = layer(), leaf(*shape)
    with torch.autocast("cpu", enabled=autocast and not isinstance(model, nn.LSTM)):
        y = model(x)[0].square().sum()
        inputs = [x, *model.parameters()]
        plan = Plan(y, inputs)
        assert plan.mode == "replay"
        assert_identical(plan.vjp(), reference(y, inputs))


def test_create_graph_is_differentiable_by_inputs_and_cotangents(backend):
    def product(x, cotangent):
        return Plan(chain(x, 2) * x, x).vjp(cotangent, create_graph=True)[0]

    assert torch.autograd.gradcheck(product, [leaf(3, dtype=torch.float64) for _ in range(2)])


def test_forward_mode_and_vmap_see_through_a_pass(backend):
    x, tangent = leaf(3), torch.randn(3)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, tangent)
        (gradient,) = Plan(dual.sin().sum(), dual).vjp()
        torch.testing.assert_close(forward_ad.unpack_dual(gradient).tangent, -x.sin() * tangent)
    plan = Plan(x.sin(), x)
    torch.testing.assert_close(torch.vmap(lambda c: plan.vjp(c)[0])(torch.eye(3)), x.cos().diag())


@pytest.mark.parametrize("target", ["leaf", "tensor", "before node", "after node"])
def test_hooks_added_after_planning_apply_until_removed(backend, target):
    x = leaf(3)
    hidden = x.sin()
    plan = Plan(hidden.sum(), x)
    mode = plan.mode
    handle = {
        "leaf": lambda: x.register_hook(lambda g: 2 * g),
        "tensor": lambda: hidden.register_hook(lambda g: 2 * g),
        "before node": lambda: hidden.grad_fn.register_prehook(lambda g: (2 * g[0],)),
        "after node": lambda: hidden.grad_fn.register_hook(lambda g, _: (2 * g[0],)),
    }[target]()
    assert_identical(plan.vjp(), [2 * x.cos()])
    assert_identical(plan.jacobian(), [2 * x.cos()[None]])
    handle.remove()
    assert_identical(plan.vjp(), [x.cos()])
    assert plan.mode == mode


def test_retain_grad_accumulates_as_in_torch(backend):
    x = leaf(3)
    hidden = x.sin()
    plan = Plan((hidden * 3).sum(), [x, hidden])
    hidden.retain_grad()
    plan.vjp()
    plan.vjp()
    assert hidden.grad.tolist() == [6, 6, 6]


def test_code_that_needs_a_graph_task_gets_one(backend):
    x, w, events = leaf(3), leaf(3), []
    queue = torch.autograd.Variable._execution_engine.queue_callback
    y = CallsInBackward.apply(x, lambda: queue(lambda: events.append("callback")))
    Plan(y.sum(), x).vjp()
    a, b = x.sin(), w.sin()
    plan = Plan((a * b).sum(), [x, w])
    torch.autograd.graph.register_multi_grad_hook([a, b], lambda g: events.append(len(g)))
    plan.vjp()
    assert events == ["callback", 2]


def test_nodes_that_no_input_needs_do_not_run(backend):
    x, w = leaf(3), leaf(3)
    y = (x + CallsInBackward.apply(w, pytest.fail)).sum()
    assert_identical(Plan(y, x).vjp(), [torch.ones(3)])


def test_an_unneeded_derivative_may_be_unimplemented(backend):
    a, x = torch.rand(3, requires_grad=True), torch.rand(3, requires_grad=True)
    y = torch.igamma(a, x).sum()
    assert_identical(Plan(y, x).vjp(), reference(y, x))


def test_intermediate_gradients_are_released_on_the_way(native):
    x = leaf(10_000)
    plan = Plan(chain(x, 50).sum(), x)
    with torch.profiler.profile(profile_memory=True) as profiler:
        assert plan.mode == "replay"
        plan.vjp()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    assert x.nbytes <= changes.cumsum(0).max() < 5 * x.nbytes


def test_the_plan_owns_the_graph_as_it_was(backend):
    x = leaf(3)
    y = NumpySquare.apply(x) * 1
    node = weakref.ref(y.grad_fn.next_functions[0][0])
    plan = Plan(y, x)
    y.mul_(10)
    del y
    gc.collect()
    assert_identical(plan.vjp(torch.ones(3)), [2 * x])
    del plan
    assert node() is None


def test_a_graph_freed_after_planning_gives_torchs_error(backend):
    x = leaf(3, 3)
    y = overwrite_a_row(x, x).sum()
    plan = Plan(y, x)
    y.backward()
    for run in (plan.vjp, plan.jacobian, plan.profile, Plan(y, x).vjp):
        with pytest.raises(RuntimeError, match="backward through the graph a second time"):
            run()
    assert torch.is_grad_enabled()


def test_one_plan_serves_many_threads(backend):
    x = leaf(8)
    y = chain(x, 30) * x
    plan, cotangents = Plan(y, x), torch.randn(40, 8)
    with ThreadPoolExecutor(4) as pool:
        assert_identical(
            list(pool.map(plan.vjp, cotangents)), [reference(y, x, c) for c in cotangents]
        )


@pytest.mark.parametrize(
    ("cotangents", "error", "message"),
    [
        (None, RuntimeError, "only for a single real number"),
        (torch.ones(2, 3), RuntimeError, r"shape \(3,\), got .* shape \(2, 3\)"),
        (torch.ones(3, dtype=torch.complex64), RuntimeError, "got torch.complex64"),
        ([torch.ones(3)] * 2, ValueError, r"one entry per output \(1\), got 2"),
        ([1.0], TypeError, r"`cotangents\[0\]` must be a Tensor, got float"),
        (torch.ones(3, device="meta"), RuntimeError, "device"),
    ],
)
def test_bad_cotangents_are_named(backend, cotangents, error, message):
    x = leaf(3)
    with pytest.raises(error, match=message):
        Plan(x * 2, x).vjp(cotangents)


def offloaded(x):
    with torch.autograd.graph.save_on_cpu():
        return x.sin()


def checkpointed_view_update(x):
    def update(t):
        result = t.clone()
        result[:2].sin_()
        return result

    return checkpoint(update, x, use_reentrant=False)


@pytest.mark.parametrize(
    ("function", "mode", "reason"),
    [
        (lambda x: chain(x, 3), "replay", "built-in"),
        (lambda x: chain(x * leaf(8), 3), "replay", "built-in"),
        (nn.Linear(8, 8).requires_grad_(False), "replay", "built-in"),
        (nn.Linear(8, 8), "engine", "no input needs"),
        (lambda x: x * leaf(5000, 8), "engine", "MulBackward0 would compute"),
        (NumpySquare.apply, "engine", "NumpySquareBackward is a custom node"),
        (offloaded, "engine", "saved-tensor hooks"),
        (checkpointed_view_update, "engine", "saved-tensor hooks"),
        (lambda x: x.to("meta").sin(), "engine", "is on meta"),
    ],
)
def test_the_plan_says_how_it_runs_and_why(native, function, mode, reason):
    x = leaf(8)
    plan = Plan(function(x), x)
    assert plan.mode == mode
    assert reason in plan.reason
    assert plan.reason in repr(plan)


def test_the_mode_follows_the_state_of_the_thread(native):
    x = leaf(3)
    plan = Plan(x.sin(), x)
    with torch.autograd.set_detect_anomaly(True):
        assert plan.reason == "anomaly mode is on"
    with FlopCounterMode(display=False):
        assert plan.reason == "a dispatch mode is active"
    assert plan.mode == "replay"


@pytest.mark.parametrize(
    "name", ["chain", "numpy", pytest.param("gru", marks=pytest.mark.real_device), "compiled"]
)
def test_jacobian_matches_torchs_loop(backend, device, dtype, name):
    gru = nn.GRU(3, 2, device=device, dtype=dtype)
    function = {"chain": lambda t: chain(t, 2).cumsum(0).t(), "gru": lambda t: gru(t)[0]}.get(
        name, NumpySquare.apply
    )
    if name == "compiled":
        function = torch.compile(lambda t: t.sin() * t.sum(), backend="aot_eager")
    x = leaf(4, 3, device=device, dtype=dtype)
    expected = torch.autograd.functional.jacobian(function, x).reshape(-1, 4, 3)
    assert_identical(Plan(function(x), x).jacobian(batched=False), [expected])
    torch.testing.assert_close(Plan(function(x), x).jacobian(), [expected])


def test_jacobian_stacks_outputs_without_mixing_their_infinities(backend):
    x, w, unused = torch.tensor([0.0, 4.0], requires_grad=True), leaf(), leaf(2)
    by_x, by_w, by_unused = Plan([x * 3, w * 2, x[:0], x.sqrt().sum()], [x, w, unused]).jacobian()
    assert by_x.tolist() == [[3, 0], [0, 3], [0, 0], [float("inf"), 0.25]]
    assert by_w.tolist() == [0, 0, 2, 0]
    assert by_unused is None


def test_jacobian_is_dense_for_sparse_gradients(backend):
    table = nn.Embedding(3, 1, sparse=True)
    (rows,) = Plan(table(torch.tensor([2, 0, 2])), table.weight).jacobian()
    assert torch.equal(rows, torch.eye(3)[[2, 0, 2], :, None])


def test_jacobian_of_no_elements_has_no_rows(backend):
    x = leaf(2, 3)
    assert_identical(Plan(x[:0], [x, leaf()]).jacobian(), [torch.empty(0, 2, 3), None])


def test_jacobian_refuses_complex_and_sparse_outputs(backend):
    x = leaf(2)
    with pytest.raises(RuntimeError, match="view_as_real"):
        Plan(x * 1j, x).jacobian()
    with pytest.raises(RuntimeError, match="to_dense"):
        Plan(x.to_sparse(), x).jacobian()


@pytest.fixture
def interruptible():
    """A job that a shell starts in the background inherits an ignored SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("wasteful", [False, True], ids=["replayable", "engine"])
def test_ctrl_c_interrupts_a_jacobian(backend, wasteful, batched):
    x = leaf(1, 1)
    y = chain(x @ leaf(1, 1) if wasteful else x, 1000).expand(1, 50_000)  # Minutes of work.
    plan = Plan(y, x)
    timer = threading.Timer(0.1, _thread.interrupt_main)
    start = time.monotonic()
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        plan.jacobian(batched=batched)
    assert time.monotonic() - start < 60
    assert_identical(plan.vjp(torch.ones_like(y)), reference(y, x, torch.ones_like(y)))
