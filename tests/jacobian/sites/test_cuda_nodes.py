"""The rules for recurrent nodes that only CUDA makes, with CPU kernels in the place of CUDA's.

The nodes are torch's own, so their slots and saved values are those of a GPU.
"""

import pytest
import torch
from torch import nn

from tests.jacobian.reference import assert_proved, per_sample

aten = torch.ops.aten
MODES = ["RNN_RELU", "RNN_TANH", "LSTM", "GRU"]


def pulled_back(function, operands, cotangents):
    outputs, pull_back = torch.func.vjp(function, *operands)
    pairs = zip(outputs, cotangents, strict=False)
    return pull_back(tuple(torch.zeros_like(y) if g is None else g for y, g in pairs))


def layers(x, weights, state, each, mode, projection, count, batch_first, both_ways):
    run, hidden = getattr(torch, MODES[mode].lower()), 4
    gates = hidden * {"LSTM": 4, "GRU": 3}.get(MODES[mode], 1)
    shapes = [(gates, -1)] * 2 + [(gates,)] * 2 * (each >= 4) + [(-1, hidden)]
    weights = [weight.reshape(shapes[at % each]) for at, weight in enumerate(weights)]
    options = each - bool(projection) == 4, count, 0.0, True, both_ways, batch_first
    return run(x, state if MODES[mode] == "LSTM" else state[0], weights, *options)


def cudnn_rnn(x, weights, each, _, h, c, mode, _size, projection, count, first, _p, _t, both, *__):
    results = layers(x, weights, [h, c], each, mode, projection, count, first, both)
    return *results, *(x.new_empty(0) for _ in range(5 - len(results)))


def cudnn_rnn_backward(x, weights, each, _, h, c, _y, gy, gh, gc, mode, _size, *options):
    projection, count, first, _, _, both = options[:6]

    def run(x, weights, *state):
        return layers(x, weights, state, each, mode, projection, count, first, both)

    by_x, by_weights, *by_state = pulled_back(
        run, [x, weights, h, h if c is None else c], [gy, gh, gc]
    )
    return by_x, *by_state, by_weights


def lstm(gates, c):
    enter, forget, new, leave = gates.chunk(4, 1)
    c = forget.sigmoid() * c + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * c.tanh(), c


def lstm_cell(from_x, from_h, c, x_bias, h_bias):
    gates = from_x + from_h + x_bias + h_bias
    return *lstm(gates, c), gates


def lstm_cell_backward(gh, gc, c, _, gates, _has_bias):
    by_gates, by_c = pulled_back(lstm, [gates, c], [gh, gc])
    return by_gates, by_c, by_gates.sum(0)


def gru(from_x, from_h, h):
    (x_reset, x_keep, x_new), (reset, keep, new) = from_x.chunk(3, 1), from_h.chunk(3, 1)
    return ((x_new + (x_reset + reset).sigmoid() * new).tanh().lerp(h, (x_keep + keep).sigmoid()),)


def gru_cell(from_x, from_h, h, x_bias, h_bias):
    operands = from_x + x_bias, from_h + h_bias, h
    return *gru(*operands), torch.cat(operands, 1)


def gru_cell_backward(gh, kept, _has_bias):
    found = pulled_back(gru, kept.split(3 * gh.shape[1], 1), [gh])
    return *found, found[0].sum(0), found[1].sum(0)


KERNELS = {
    "_cudnn_rnn": cudnn_rnn,
    "_cudnn_rnn_backward": cudnn_rnn_backward,
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
    "_thnn_fused_gru_cell": gru_cell,
    "_thnn_fused_gru_cell_backward": gru_cell_backward,
}


@pytest.fixture(autouse=True)
def _kernels(reader):
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in KERNELS.items():
            library.impl(name, kernel, "CPU")
        yield


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True}),
        (nn.LSTM, {"num_layers": 2, "proj_size": 3}),
        (nn.LSTM, {"proj_size": 3, "bias": False, "bidirectional": True}),
        (nn.GRU, {"num_layers": 2, "bidirectional": True}),
        (nn.RNN, {"bias": False}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
@pytest.mark.parametrize("as_autocast_has_them", [False, True])
def test_cudnn_layers(kind, options, batch_first, as_autocast_has_them):
    embed, rnn = nn.Linear(3, 3).double(), kind(3, 4, batch_first=batch_first, **options).double()
    x, cells = embed(torch.randn(4, 4, 3).double()), rnn.num_layers * (1 + rnn.bidirectional)
    weights, is_lstm = list(rnn.parameters()), kind is nn.LSTM
    h, c = x.new_ones(cells, 4, rnn.proj_size or 4), x.new_ones(cells, 4, 4) if is_lstm else None
    sizes = MODES.index(rnn.mode), 4, rnn.proj_size, rnn.num_layers
    settings = *sizes, batch_first, 0.0, True, rnn.bidirectional, [], None
    given = weights
    if as_autocast_has_them:  # columns of one buffer, into which the weights are copied
        buffer, given, start = x.new_zeros(sum(weight.numel() for weight in weights)), [], 0
        for weight in weights:
            given.append(buffer[start : (start := start + weight.numel())].view(-1, 1))
            given[-1].view_as(weight).copy_(weight)
    for _ in range(2):  # The second call starts from the state that the first left.
        y, h, c = aten._cudnn_rnn(x, given, len(weights) // cells, None, h, c, *settings)[:3]
        c = c if is_lstm else None
    states = [state.transpose(0, 1) for state in (h, c) if state is not None]
    for parts in ([y if batch_first else y.transpose(0, 1), *states], states[:1]):
        assert_proved(sum(map(per_sample, parts)), [*embed.parameters(), *weights])


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_fused_cells(kind):
    cell, h = kind(3, 5).double(), torch.zeros(4, 5).double()
    c, biases = h, (cell.bias_ih, cell.bias_hh)
    for x in torch.randn(3, 4, 3).double():
        products = x @ cell.weight_ih.T, h @ cell.weight_hh.T
        if kind is nn.LSTMCell:
            h, c, _ = aten._thnn_fused_lstm_cell(*products, c, *biases)
        else:
            h, _ = aten._thnn_fused_gru_cell(*products, h, *biases)
    assert_proved(per_sample(h + c), cell.parameters())
