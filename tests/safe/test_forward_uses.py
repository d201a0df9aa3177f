"""`forward_laplacian` at scale and among other tools, against closed forms."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacfwd, vmap
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from gradwright import safe


def network(inputs, activation=nn.Tanh, **options):
    layers = nn.Linear(inputs, 5), activation(), nn.Linear(5, 2, bias=False)
    return nn.Sequential(*layers).to(dtype=torch.float64, **options)


def points(*shape, **options):
    return torch.randn(*shape, dtype=torch.float64, **options)


def closed_form(net, x):
    inner, outer, h = net[0].weight, net[2].weight, net[0](x)
    if isinstance(net[1], nn.Tanh):
        first, second = h.cosh() ** -2, -2 * h.tanh() * h.cosh() ** -2
    else:
        first, second = h.neg().sigmoid(), -h.sigmoid() * h.neg().sigmoid()
    slopes = (first[..., None, :] * outer) @ inner
    return net(x), slopes, (second * inner.square().sum(1)) @ outer.T


def weight_gradients(net, results):
    return torch.autograd.grad(results[2].square().sum(), list(net.parameters()))


class Largest(TorchDispatchMode):
    """Finds the most elements that one tensor's memory held."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result):
            held = result.untyped_storage().nbytes() // result.element_size()
            self.elements = max(self.elements, held)
        return result


@pytest.mark.parametrize("chunk_size", [None, 1, 9, 70, 500])
def test_many_coordinates_give_the_same_in_any_chunks(chunk_size, device):
    net, x = network(100, device=device), points(3, 100, device=device)
    found, wanted = safe.forward_laplacian(net, x, chunk_size=chunk_size), closed_form(net, x)
    assert_close(found, wanted)
    assert_close(weight_gradients(net, found), weight_gradients(net, wanted))


def test_chunks_follow_dims():
    x, dims = points(3, 40), list(range(39, 0, -2))
    _, slopes, curvature = safe.forward_laplacian(torch.sin, x, dims=dims, chunk_size=11)
    assert_close(slopes, x.cos().diag_embed()[..., dims])
    assert_close(curvature, -x.sin() * (torch.arange(40) % 2))


def test_chunks_bound_the_largest_tensor():
    net, x = nn.Sequential(nn.Linear(60, 80), nn.Tanh(), nn.Linear(80, 1)), torch.randn(7, 60)
    with torch.no_grad(), Largest() as largest:
        safe.forward_laplacian(net, x, chunk_size=10)
    assert largest.elements <= 10 * 7 * 80


@pytest.mark.parametrize("activation", [nn.Tanh, nn.LogSigmoid])
def test_a_sum_over_nodes_holds_three_slopes_for_each(activation):
    net, x = network(3, activation), points(2, 50, 3)
    with Largest() as largest:
        found = safe.forward_laplacian(lambda t: net(t.view(2, 50, 3)).sum(1), x.flatten(1))
    value, slopes, curvature = closed_form(net, x)
    assert_close(found, (value.sum(1), slopes.transpose(1, 2).flatten(2), curvature.sum(1)))
    assert largest.elements <= 3 * 2 * 50 * 5


def test_a_sum_over_pairs_holds_six_slopes_for_each():
    x, (i, j) = points(2, 30, 3), torch.triu_indices(30, 30, 1)

    def f(t):
        return torch.cdist(t := t.view(2, 30, 3), t)[:, i, j].sum(1)

    with Largest() as largest:
        curvature = safe.forward_laplacian(f, x.flatten(1))[2]
    assert_close(curvature, (4 / (x[:, i] - x[:, j]).norm(dim=2)).sum(1))
    assert largest.elements <= 6 * 2 * 30 * 30 * 3


@pytest.mark.parametrize("activation", [nn.Tanh, nn.LogSigmoid])
@pytest.mark.parametrize("width", [3, 20])
@pytest.mark.filterwarnings("ignore:An output with")  # From torch's rule for log_sigmoid in vmap.
def test_it_composes_with_transforms(width, activation, backward_passes):
    net, sets = network(width, activation), points(2, 4, width)
    x, weights = sets[0], {name: p.detach() for name, p in net.named_parameters()}

    def loss(weights, x):
        curvature = safe.forward_laplacian(lambda t: functional_call(net, weights, t), x)[2]
        return curvature.square().sum()

    assert_close(vmap(lambda x: safe.forward_laplacian(net, x))(sets), closed_form(net, sets))
    wanted = weight_gradients(net, closed_form(net, x))
    assert_close(tuple(grad(loss)(weights, x).values()), wanted)
    assert_close(tuple(g[0] for g in vmap(grad(loss), (None, 0))(weights, sets).values()), wanted)
    by_points = grad(lambda x: closed_form(net, x)[2].square().sum())(x)
    assert_close(grad(loss, 1)(weights, x), by_points)
    assert_close(jacfwd(loss, 1)(weights, x), by_points)
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(loss(weights, forward_ad.make_dual(x, sets[1]))).tangent
    assert_close(tangent, (by_points * sets[1]).sum())
    with torch.no_grad():
        assert_close(vmap(lambda x: safe.forward_laplacian(net, x))(sets), closed_form(net, sets))
    assert not backward_passes


def test_an_op_in_place_on_a_view_works_under_vmap(backward_passes):
    def f(t):
        h = t.sin()
        h[:, :1] *= t[:, 1:]
        return h

    x = points(2, 3, 2)
    found = vmap(lambda x: safe.forward_laplacian(f, x)[2])(x)
    assert_close(found, -torch.stack([x[..., 0].sin() * x[..., 1], x[..., 1].sin()], -1))
    assert not backward_passes


def test_indices_may_differ_between_the_members_of_a_vmap():
    x, picks = points(2, 20), torch.tensor([[3, 4], [7, 7]])
    found = vmap(lambda i: safe.forward_laplacian(lambda t: t[:, i].sum(1) ** 2, x)[2])(picks)
    assert found.tolist() == [[4, 4], [8, 8]]


def test_it_runs_inside_a_compiled_function():
    net, x = network(3), points(4, 3)
    found = torch.compile(lambda x: safe.forward_laplacian(net, x * 1), backend="aot_eager")(x)
    wanted = closed_form(net, x)
    assert_close(found, wanted)
    assert_close(weight_gradients(net, found), weight_gradients(net, wanted))


def test_a_complex_field_has_complex_derivatives():
    x, k = points(3, 2), points(2)
    wave = (1j * (x @ k)).exp()
    found = safe.forward_laplacian(lambda t: (1j * (t @ k)).exp(), x)
    assert_close(found, (wave, 1j * wave[:, None] * k, -(k @ k) * wave))


def test_a_checkpoint_is_recomputed_once(backward_passes):
    net, x, calls = network(3), points(4, 3), []
    net.register_forward_pre_hook(lambda *_: calls.append(1))
    found = safe.forward_laplacian(lambda t: checkpoint(net, t, use_reentrant=False), x)
    assert (len(calls), backward_passes) == (2, [])
    assert_close(found, closed_form(net, x))


@pytest.mark.parametrize("retains", [False, True])
def test_a_tensor_hook_acts_on_later_passes_alone(retains):
    net, x = network(3, nn.LogSigmoid), points(4, 3)

    def f(t):
        (h := net[0](t)).register_hook(torch.zeros_like)
        if retains:
            h.retain_grad()
        return net[1:](h)

    found = safe.forward_laplacian(f, x)
    assert_close(found, closed_form(net, x))
    assert not torch.autograd.grad(found[0].sum(), net[0].weight)[0].any()


def cube(x, square=lambda x: x * x):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, g):
            return 3 * g * square(*ctx.saved_tensors)

    return Cube.apply(x)


def test_a_custom_function_costs_only_itself_unless_it_looks_past_its_operands(backward_passes):
    x = points(3, 2)
    wanted = (8 * x**3, (24 * x**2).diag_embed(), 48 * x)
    assert_close(safe.forward_laplacian(lambda t: cube(2 * t), x), wanted)
    assert not backward_passes
    assert_close(safe.forward_laplacian(lambda t: cube(2 * t, lambda _: 4 * t * t), x), wanted)
    assert backward_passes


def test_a_custom_function_keeps_its_curvature_without_grad_mode(backward_passes):
    x = points(3, 2)
    with torch.no_grad():
        assert_close(safe.forward_laplacian(cube, x)[2], 6 * x)
    assert not backward_passes


@pytest.mark.parametrize("change", [torch.relu, lambda g: g.clamp(-2, 2)])
def test_a_backward_that_is_not_linear_is_taken_as_backward_passes_take_it(change):
    class Changed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, t: t.clone())
        backward = staticmethod(lambda ctx, g: change(g))

    x, weights = points(3, 3), torch.tensor([5, -5, 1.0], dtype=torch.float64)
    _, slopes, curvature = safe.forward_laplacian(lambda t: Changed.apply(t * t) @ weights, x)
    assert_close(slopes, 2 * x * change(weights))
    assert_close(curvature, 2 * change(weights).sum().expand(3))


@pytest.mark.parametrize("activation", [nn.Tanh, nn.LogSigmoid])
def test_the_call_may_be_inside_a_checkpoint(activation):
    net, x = network(3, activation), points(4, 3)

    def f(t):
        return net(torch.cat([x[:, :2], t.sin(), t], 1)[:, 5:])

    found = checkpoint(safe.forward_laplacian, f, x, use_reentrant=False)
    assert_close(found, closed_form(net, x))
    assert_close(weight_gradients(net, found), weight_gradients(net, closed_form(net, x)))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@pytest.mark.parametrize(
    ("function", "power"),
    [(torch.positive, 1), (torch.sqrt, 0.5), (torch.rsqrt, -0.5), (torch.reciprocal, -1)],
)
def test_an_amplitude_may_be_near_the_end_of_its_range(function, power, scale, backward_passes):
    x = torch.linspace(-1, 1, 6).view(3, 2)
    found = safe.forward_laplacian(lambda t: function(scale * (t * t).sum(1).exp()).log(), x)
    assert_close(found[1:], (2 * power * x, torch.full([3], 4.0 * power)))
    assert not backward_passes


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_what_has_no_derivative_raises(mode):
    x = points(3, 2)
    for f, message in [
        (lambda t: cube(t, lambda x: x.detach() ** 2), "no second derivative"),
        (torch.special.spherical_bessel_j0, "spherical_bessel_j0"),
        (vmap(torch.special.spherical_bessel_j0), "spherical_bessel_j0"),
        (torch.ops.aten.special_spherical_bessel_j0, "spherical_bessel_j0"),
        (lambda t: torch.stack([torch.linspace(a, b, 2) for a, b in t]) * t, "linspace"),
        (lambda t: t.new_tensor([[b, a] for a, b in t]) * t, "new_tensor"),
        (torch.no_grad()(torch.sin), "no_grad"),
        (lambda t: t.tanh().add_(1), "inplace"),
    ]:
        with pytest.raises(RuntimeError, match=message), mode():
            safe.forward_laplacian(f, x)
    with pytest.raises(ValueError, match="chunk_size"):
        safe.forward_laplacian(torch.sin, x, chunk_size=0)


def test_numbers_that_do_not_depend_on_the_points_may_be_read():
    x, end = points(3, 2), torch.tensor(2.0, requires_grad=True)

    def f(t):
        return torch.as_tensor(t).square() * torch.linspace(1, end, 2) * t.new_tensor([3, 4])

    with torch.no_grad():
        assert safe.forward_laplacian(f, x)[2].tolist() == [[6, 16]] * 3
