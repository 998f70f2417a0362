"""The formulas in PyTorch's manual, in NumPy, with its names and axes. Each module has random weights."""

import itertools

import numpy as np

random = np.random.default_rng(0)


def normal(*shape):
    return (random.normal(size=shape) / np.prod(shape[1:], initial=2) ** 0.5).astype(np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def on_channels(vector, x):
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def standardised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


class Net:
    """`forward(self, x)`, with modules and arrays as attributes."""

    def __init__(self, forward, **members):
        self.forward, self.members = forward, {name: m for name, m in members.items() if m is not None}
        vars(self).update(members)

    def __call__(self, *x):
        return self.forward(self, *x)

    def state_dict(self):
        state = {}
        for name, member in self.members.items():
            inner = member.state_dict() if isinstance(member, Net) else None
            state |= {name: member} if inner is None else {f"{name}.{key}": a for key, a in inner.items()}
        return state


def Sequential(*modules):
    def forward(_, x):
        for module in modules:
            x = module(x)
        return x

    return Net(forward, **{str(number): module for number, module in enumerate(modules)})


def cat(arrays, axis):
    return np.concatenate(arrays, axis)


def Tanh():
    return Net(lambda _, x: np.tanh(x))


def Flatten():
    return Net(lambda _, x: x.reshape(len(x), -1))


def PixelShuffle(r):
    def forward(_, x):
        y = np.zeros((len(x), x.shape[1] // r**2, x.shape[2] * r, x.shape[3] * r))
        for a, b in np.ndindex(r, r):
            y[:, :, a::r, b::r] = x[:, a * r + b :: r**2]
        return y

    return Net(forward)


def Linear(inputs, outputs, bias=True):
    forward = lambda m, x: x @ m.weight.T + (m.bias if bias else 0)
    return Net(forward, weight=normal(outputs, inputs), bias=normal(outputs) if bias else None)


def Bilinear(first, second, outputs):
    forward = lambda m, x, y: np.einsum("ni,oij,nj->no", x, m.weight, y) + m.bias
    return Net(forward, weight=normal(outputs, first, second), bias=normal(outputs))


def Embedding(count, features):
    return Net(lambda m, x: m.weight[x], weight=normal(count, features))


def PReLU(channels=1):
    return Net(lambda m, x: np.where(x > 0, x, x * on_channels(m.weight, x)), weight=normal(channels))


def _taps(kernel, counts, stride, dilation):
    """Each place in the kernel, and the positions of the larger image that it meets."""
    for tap in np.ndindex(kernel):
        yield (
            tap,
            [slice(k * dilation, k * dilation + (n - 1) * stride + 1, stride) for k, n in zip(tap, counts)],
        )


def Conv(inputs, outputs, kernel, stride=1, padding=0, dilation=1, groups=1):
    def forward(m, x):
        x = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * len(kernel))
        counts = [(n - dilation * (k - 1) - 1) // stride + 1 for n, k in zip(x.shape[2:], kernel)]
        y = np.zeros((len(x), outputs, *counts))
        for out, at in np.ndindex(m.weight.shape[:2]):
            channel = out // (outputs // groups) * (inputs // groups) + at
            for tap, window in _taps(kernel, counts, stride, dilation):
                y[:, out] += m.weight[out, at][tap] * x[:, channel, *window]
        return y + on_channels(m.bias, y)

    return Net(forward, weight=normal(outputs, inputs // groups, *kernel), bias=normal(outputs))


def ConvTranspose(inputs, outputs, kernel, stride=1, padding=0, output_padding=0, groups=1):
    def forward(m, x):
        sizes = [(n - 1) * stride + k + output_padding for n, k in zip(x.shape[2:], kernel)]
        y = np.zeros((len(x), outputs, *sizes))
        for channel, at in np.ndindex(m.weight.shape[:2]):
            out = channel // (inputs // groups) * (outputs // groups) + at
            for tap, window in _taps(kernel, x.shape[2:], stride, 1):
                y[:, out, *window] += m.weight[channel, at][tap] * x[:, channel]
        return y[:, :, *(slice(padding, n - padding) for n in sizes)] + on_channels(m.bias, y)

    return Net(forward, weight=normal(inputs, outputs // groups, *kernel), bias=normal(outputs))


Conv1d = Conv2d = Conv3d = Conv
ConvTranspose1d = ConvTranspose2d = ConvTranspose3d = ConvTranspose


def _affine(normalise, channels, **statistics):
    forward = lambda m, x: normalise(m, x) * on_channels(m.weight, x) + on_channels(m.bias, x)
    return Net(forward, weight=normal(channels), bias=normal(channels), **statistics)


def BatchNorm(channels):
    return _affine(
        lambda m, x: (x - on_channels(m.running_mean, x)) / np.sqrt(on_channels(m.running_var, x) + 1e-5),
        channels,
        running_mean=normal(channels),
        running_var=1 + normal(channels) ** 2,
        num_batches_tracked=np.array(7),
    )


BatchNorm1d = BatchNorm2d = BatchNorm


def InstanceNorm2d(channels, affine, track_running_stats):
    return BatchNorm(channels) if track_running_stats else GroupNorm(channels, channels)


def GroupNorm(groups, channels):
    return _affine(lambda _, x: standardised(x.reshape(len(x), groups, -1), 2).reshape(x.shape), channels)


def LayerNorm(shape):
    forward = lambda m, x: standardised(x, tuple(range(-len(shape), 0))) * m.weight + m.bias
    return Net(forward, weight=normal(*shape), bias=normal(*shape))


def _rnn_step(x, h, _, c):
    return np.tanh(x + h), c


def _lstm_step(x, h, _, c):
    i, f, g, o = np.split(x + h, 4, -1)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return sigmoid(o) * np.tanh(c), c


def _gru_step(x, h, before, c):
    (xr, xz, xn), (hr, hz, hn) = np.split(x, 3, -1), np.split(h, 3, -1)
    z = sigmoid(xz + hz)
    return (1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn) + z * before, c


def _recurrent(step, gates):
    def build(inputs, size, num_layers=1, bias=True, bidirectional=False, batch_first=True):
        directions, arrays = ["", "_reverse"][: 1 + bidirectional], {}
        for depth, direction in itertools.product(range(num_layers), directions):
            for part, width in ("ih", size * len(directions) if depth else inputs), ("hh", size):
                arrays[f"weight_{part}_l{depth}{direction}"] = normal(gates * size, width)
                arrays[f"bias_{part}_l{depth}{direction}"] = normal(gates * size) if bias else None

        def run(x, name):
            linear = lambda part, x: (
                x @ arrays[f"weight_{part}{name}"].T + (arrays[f"bias_{part}{name}"] if bias else 0)
            )
            h = c = np.zeros((len(x), size))
            y, times = np.zeros((*x.shape[:2], size)), range(x.shape[1])
            for t in reversed(times) if name.endswith("reverse") else times:
                y[:, t], c = h, c = step(linear("ih", x[:, t]), linear("hh", h), h, c)
            return y

        def forward(_, x):
            for depth in range(num_layers):
                x = cat([run(x, f"_l{depth}{direction}") for direction in directions], -1)
            return x, None

        return Net(forward, **arrays)

    return build


RNN, LSTM, GRU = _recurrent(_rnn_step, 1), _recurrent(_lstm_step, 4), _recurrent(_gru_step, 3)


def GRUCell(inputs, size):
    layer = GRU(inputs, size)
    arrays = {key.removesuffix("_l0"): array for key, array in layer.members.items()}
    return Net(lambda _, x: layer(x[:, None])[0][:, 0], **arrays)


def MultiheadAttention(size, heads, bias=True, kdim=None, vdim=None, batch_first=True):
    weights = [normal(size, inputs or size) for inputs in (size, kdim, vdim)]
    biases = [normal(size) * bias for _ in weights]

    def forward(m, *inputs):
        q, k, v = ((x @ w.T + b).reshape(*x.shape[:2], heads, -1) for x, w, b in zip(inputs, weights, biases))
        scores = np.exp(np.einsum("nqhd,nkhd->nhqk", q, k) / np.sqrt(size // heads))
        y = np.einsum("nhqk,nkhd->nqhd", scores / scores.sum(-1, keepdims=True), v)
        return m.out_proj(y.reshape(*y.shape[:2], size)), None

    apart = {f"{name}_proj_weight": weight for name, weight in zip("qkv", weights)}
    return Net(
        forward,
        **(apart if kdim else {"in_proj_weight": cat(weights, 0)}),
        in_proj_bias=cat(biases, 0) if bias else None,
        out_proj=Linear(size, size, bias),
    )


def Parameter(array):
    return array
