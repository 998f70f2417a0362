"""Models carried over from PyTorch's formulas in NumPy, and from PyTorch itself where it is installed."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpy_torch
import pytest
import safetensors.numpy
from numpy_torch import normal

import jaxflux as jf
from jaxflux.interop import PReLU, TorchGRU, TorchGRUCell, params_from_torch

# With PyTorch's axes. Each sample of the first four has 24 values.
LINES, IMAGES, VOLUMES, STEPS = normal(2, 4, 6), normal(2, 2, 3, 4), normal(2, 2, 2, 3, 2), normal(2, 6, 4)
VECTORS, TOKENS = normal(2, 4), np.array([[0, 4, 2], [1, 1, 3]])


class Channels:
    """Marks an input whose channels come last in jaxflux."""

    def __init__(self, x):
        self.x = x


def sequences(nn, module):
    """A recurrent or attention module without its second result."""
    return nn.Net(lambda m, x: m.inner(x)[0], inner=module)


class Fusion(jf.Composite):
    """Flattens in its own code, where the features meet others, a gate and a shortcut."""

    conv: jf.Layer
    gate: jf.Layer
    norm: jf.Layer
    head: jf.Layer

    def compose(self, layers, x):
        features = jnp.tanh(layers.conv(x)).reshape(len(x), -1)
        features = features + features * jf.softmax(layers.gate(features))
        return layers.head(layers.norm(jnp.concatenate([x.mean((1, 2)), features], -1)))


def fusion(nn):
    def forward(m, x):
        features = nn.Tanh()(m.conv(x)).reshape(len(x), -1)
        scores = 2.718281828459045 ** m.gate(features)
        features = features + features * scores / scores.sum(1)[:, None]
        return m.head(m.norm(nn.cat([x.mean((2, 3)), features], 1)))

    return nn.Net(
        forward,
        conv=nn.Conv2d(2, 2, (1, 1)),
        gate=nn.Linear(24, 24),
        norm=nn.BatchNorm1d(26),
        head=nn.Linear(26, 3),
    )


class Tied(jf.Composite):
    tokens: jf.Layer
    positions: jf.Layer
    blocks: tuple

    def compose(self, layers, x):
        x = layers.tokens(x) + layers.positions.params["weight"][None]
        for block in (*layers.blocks, layers.blocks[0]):
            x = jax.checkpoint(block)(x)
        return x @ layers.tokens.params["weight"].T


def tied(nn):
    first, second, tokens, head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Embedding(5, 4), nn.Linear(4, 5, False)
    head.weight = vars(head).get("members", {})["weight"] = tokens.weight
    forward = lambda m, x: m.head(m.blocks(m.tokens(x) + m.positions))
    blocks = nn.Sequential(first, second, first)
    return nn.Net(forward, head=head, blocks=blocks, tokens=tokens, positions=nn.Parameter(normal(3, 4)))


class Offset(jf.Layer):
    name: str = "offset"

    def setup(self, key, x):
        return {self.name: jnp.zeros(x.shape[1:])}

    def forward(self, params, x):
        return x + params[self.name][None]


class Swapped(jf.Composite):
    second: jf.Layer
    first: jf.Layer

    def compose(self, layers, x):
        return layers.second(layers.first(x))


class Doubled(jf.Dense):
    def forward(self, params, x):
        return 2 * super().forward(params, x)


TIED = Tied(jf.Embedding(5, 4), jf.Embedding(3, 4), (jf.Dense(4, 4), jf.Dense(4, 4)))
SELF_ATTENTION = jf.MultiHeadAttention(4, nheads=2, bias=True, return_weights=False)

# Our model, a function that builds PyTorch's from `nn`, and PyTorch's input.
CASES = {
    "dense, with activations that shift the numbers": (
        jf.Chain([jf.Dense(4, 4, jf.tanh)] * 6),
        lambda nn: nn.Sequential(*(m for _ in range(6) for m in (nn.Linear(4, 4), nn.Tanh()))),
        VECTORS,
    ),
    "convolutions in 1d": (
        jf.Chain(
            jf.Conv((3,), 4, 4, pad=2, dilation=2),
            jf.DepthwiseConv((2,), 4, 8),
            jf.ConvTranspose((3,), 8, 4, stride=2, pad=1, outpad=1, groups=2),
        ),
        lambda nn: nn.Sequential(
            nn.Conv1d(4, 4, (3,), padding=2, dilation=2),
            nn.Conv1d(4, 8, (2,), groups=4),
            nn.ConvTranspose1d(8, 4, (3,), 2, 1, 1, groups=2),
        ),
        Channels(LINES),
    ),
    "convolutions in 2d": (
        jf.Chain(
            jf.ConvTranspose((2, 3), 2, 2, stride=2),
            jf.CrossCor((2, 2), 2, 4),
            jf.Conv((2, 3), 4, 6, stride=2, pad=1, groups=2),
        ),
        lambda nn: nn.Sequential(
            nn.ConvTranspose2d(2, 2, (2, 3), 2),
            nn.Conv2d(2, 4, (2, 2)),
            nn.Conv2d(4, 6, (2, 3), 2, 1, groups=2),
        ),
        Channels(IMAGES),
    ),
    "convolutions in 3d, flattened": (
        jf.Chain(jf.ConvTranspose((2, 1, 2), 2, 3), jf.Conv((2, 2, 2), 3, 2), jf.flatten, jf.Dense(16, 3)),
        lambda nn: nn.Sequential(
            nn.ConvTranspose3d(2, 3, (2, 1, 2)), nn.Conv3d(3, 2, (2, 2, 2)), nn.Flatten(), nn.Linear(16, 3)
        ),
        Channels(VOLUMES),
    ),
    "norms": (
        jf.Chain(
            jf.BatchNorm(2),
            jf.InstanceNorm(2, affine=True),
            jf.InstanceNorm(2, affine=True, track_stats=True),
            PReLU(2),
            jf.GroupNorm(2, 1),
            jf.LayerNorm(3, 4, 2),
        ),
        lambda nn: nn.Sequential(
            nn.BatchNorm2d(2),
            nn.InstanceNorm2d(2, affine=True, track_running_stats=False),
            nn.InstanceNorm2d(2, affine=True, track_running_stats=True),
            nn.PReLU(2),
            nn.GroupNorm(1, 2),
            nn.LayerNorm((2, 3, 4)),
        ),
        Channels(IMAGES),
    ),
    "layers between flatten and dense": (
        jf.Chain(
            *(jf.BatchNorm(2), jf.flatten, jf.Dropout(0.5), jf.BatchNorm(24), PReLU(24), PReLU(), Offset()),
            *(jf.tanh, jf.LayerNorm(24), jf.Dense(24, 3)),
        ),
        lambda nn: nn.Sequential(
            *(nn.BatchNorm2d(2), nn.Flatten(), nn.BatchNorm1d(24), nn.PReLU(24), nn.PReLU()),
            nn.Net(lambda m, x: x + m.offset, offset=nn.Parameter(normal(24))),
            *(nn.Tanh(), nn.LayerNorm((24,)), nn.Linear(24, 3)),
        ),
        Channels(IMAGES),
    ),
    "a decoder's reshape and a pixel shuffle": (
        jf.Chain(
            *(jf.Dense(4, 24), jf.BatchNorm(24), lambda x: x.reshape(-1, 3, 4, 2)),
            *(jf.Conv((2, 2), 2, 8), jf.BatchNorm(8), jf.PixelShuffle(2)),
        ),
        lambda nn: nn.Sequential(
            *(nn.Linear(4, 24), nn.BatchNorm1d(24), nn.Net(lambda _, x: x.reshape(-1, 2, 3, 4))),
            *(nn.Conv2d(2, 8, (2, 2)), nn.BatchNorm2d(8), nn.PixelShuffle(2)),
        ),
        VECTORS,
    ),
    "a flatten in PyTorch's own order": (
        jf.Chain(jf.BatchNorm(2), lambda x: jf.flatten(jnp.moveaxis(x, -1, 1))[:, 3:], jf.Dense(21, 3)),
        lambda nn: nn.Sequential(
            nn.BatchNorm2d(2), nn.Flatten(), nn.Net(lambda _, x: x[:, 3:]), nn.Linear(21, 3)
        ),
        Channels(IMAGES),
    ),
    "a sequence after a convolution is flattened as it is": (
        jf.Chain(jf.Conv((2,), 4, 3), jf.Dense(3, 2), jf.flatten, jf.Dense(10, 3)),
        lambda nn: nn.Sequential(
            *(nn.Conv1d(4, 3, (2,)), nn.Net(lambda _, x: x.swapaxes(1, 2))),
            *(nn.Linear(3, 2), nn.Flatten(), nn.Linear(10, 3)),
        ),
        Channels(LINES),
    ),
    "branches that are joined and flattened": (
        jf.Chain(jf.SkipConnection(jf.Conv((1, 1), 2, 1), jf.vcat), jf.flatten, jf.Dense(36, 3)),
        lambda nn: nn.Sequential(
            nn.Net(lambda m, x: nn.cat([m.conv(x), x], 1), conv=nn.Conv2d(2, 1, (1, 1))),
            *(nn.Flatten(), nn.Linear(36, 3)),
        ),
        Channels(IMAGES),
    ),
    "a composite that flattens": (
        Fusion(jf.Conv((1, 1), 2, 2), jf.Dense(24, 24), jf.BatchNorm(26), jf.Dense(26, 3)),
        fusion,
        Channels(IMAGES),
    ),
    "tied weights": (TIED, tied, TOKENS),
    "bilinear": (
        jf.Chain(jf.BatchNorm(2), jf.flatten, jf.Bilinear(24, 3)),
        lambda nn: nn.Sequential(
            nn.BatchNorm2d(2), nn.Flatten(), nn.Net(lambda m, x: m.b(x, x), b=nn.Bilinear(24, 24, 3))
        ),
        Channels(IMAGES),
    ),
    "a stacked rnn": (
        jf.Chain([jf.RNN(4, 4)] * 2),
        lambda nn: sequences(nn, nn.RNN(4, 4, 2, batch_first=True)),
        STEPS,
    ),
    "a stacked lstm in both directions": (
        jf.Chain([jf.Bidirectional(jf.LSTM(4, 2))] * 2),
        lambda nn: sequences(nn, nn.LSTM(4, 2, 2, bidirectional=True, batch_first=True)),
        STEPS,
    ),
    "grus with and without biases": (
        jf.Chain(jf.Bidirectional(TorchGRU(4, 2)), jf.GRU(4, 3, bias=False)),
        lambda nn: nn.Sequential(
            sequences(nn, nn.GRU(4, 2, bidirectional=True, batch_first=True)),
            sequences(nn, nn.GRU(4, 3, bias=False, batch_first=True)),
        ),
        STEPS,
    ),
    "a cell after flatten": (
        jf.Chain(jf.BatchNorm(2), jf.flatten, TorchGRUCell(24, 3), lambda pair: pair[0]),
        lambda nn: nn.Sequential(nn.BatchNorm2d(2), nn.Flatten(), nn.GRUCell(24, 3)),
        Channels(IMAGES),
    ),
    "attention, packed and not": (
        jf.Chain(
            SELF_ATTENTION,
            lambda x: (x, x[..., :3], x[..., :2]),
            jf.MultiHeadAttention((4, 3, 2), nheads=2, return_weights=False),
        ),
        lambda nn: nn.Sequential(
            nn.Net(lambda m, x: m.a(x, x, x)[0], a=nn.MultiheadAttention(4, 2, batch_first=True)),
            nn.Net(
                lambda m, x: m.a(x, x[..., :3], x[..., :2])[0],
                a=nn.MultiheadAttention(4, 2, bias=False, kdim=3, vdim=2, batch_first=True),
            ),
        ),
        STEPS,
    ),
}


def check(model, state_dict, x, expected, **options):
    x = np.moveaxis(x.x, 1, -1) if isinstance(x, Channels) else x
    # One program compiles faster than one a layer.
    y = jax.jit(model)(params_from_torch(model, state_dict, x, **options), x)
    is_image = any(isinstance(layer, jf.Conv | jf.GroupNorm) for layer in model.children().values())
    expected = np.moveaxis(expected, 1, -1) if is_image else expected
    np.testing.assert_allclose(y, expected, atol=2e-5, rtol=0)


def plain(x):
    return x.x if isinstance(x, Channels) else x


@pytest.fixture(autouse=True)
def _same_weights_in_any_order(monkeypatch):
    monkeypatch.setattr(numpy_torch, "random", np.random.default_rng(1))


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch", reason="needs PyTorch")


@pytest.fixture(scope="module")
def real_nn(torch):
    class Net(torch.nn.Module):
        def __init__(self, forward, **members):
            super().__init__()
            self.forward = types.MethodType(forward, self)
            for name, member in members.items():
                setattr(self, name, member)

    parameter = lambda array: torch.nn.Parameter(torch.tensor(array))
    return types.SimpleNamespace(**vars(torch.nn) | {"Net": Net, "cat": torch.cat, "Parameter": parameter})


@pytest.mark.parametrize("model, build, x", CASES.values(), ids=CASES)
def test_against_the_formulas(model, build, x, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    theirs = build(numpy_torch)
    # Neither in the order of the layers nor sorted.
    check(model, dict(reversed(theirs.state_dict().items())), x, theirs(plain(x)))


@pytest.mark.parametrize("model, build, x", CASES.values(), ids=CASES)
def test_against_pytorch(model, build, x, torch, real_nn):
    theirs = build(real_nn).eval()
    theirs.load_state_dict({key: torch.tensor(a) for key, a in build(numpy_torch).state_dict().items()})
    check(model, theirs.state_dict(), x, theirs(torch.tensor(plain(x))).detach().numpy())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_pytorchs_short_floats_and_normalised_weights(torch, dtype):
    torch.manual_seed(0)
    theirs = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 3)).to(getattr(torch, dtype))
    state_dict = {key: value.clone() for key, value in theirs.named_parameters()}
    check(jf.Dense(4, 3), state_dict, VECTORS, theirs.float()(torch.tensor(VECTORS)).detach().numpy())


def test_a_file_that_pytorch_wrote_in_bfloat16_with_tied_weights(torch, real_nn, tmp_path):
    torch.manual_seed(0)
    theirs = tied(real_nn).bfloat16()
    pytest.importorskip("safetensors.torch").save_model(theirs, tmp_path / "net")
    check(TIED, tmp_path / "net", TOKENS, theirs.float()(torch.tensor(TOKENS)).detach().numpy())


def test_a_normalised_weight_suits_a_plain_layer_and_any_weight_norm():
    v, g = normal(3, 4), normal(3, 1)
    expected = VECTORS @ (g * v / np.linalg.norm(v, axis=1, keepdims=True)).T
    for model in (layer := jf.Dense(4, 3, bias=False)), jf.WeightNorm(layer), jf.WeightNorm(layer, axis=1):
        check(model, {"weight_g": g, "weight_v": v}, VECTORS, expected)


def linears(*names, size=4):
    """Layer number n has the bias n."""
    fields = lambda n: {"weight": np.zeros((size, size), np.float32), "bias": np.full(size, n, np.float32)}
    return {f"{name}.{field}": a for n, name in enumerate(names) for field, a in fields(n).items()}


def sources(model, state_dict, **options):
    params = params_from_torch(model, state_dict, VECTORS, **options)
    return [int(leaf[0]) for leaf in jax.tree.leaves(params) if leaf.ndim == 1]


D = jf.Dense(4, 4)
TWO, POOL = jf.Chain(D, D), jf.MaxPool((1, 1))
SCALES = {"32": D, "16": D, "8": D}


@pytest.mark.parametrize(
    "model, keys, options, expected",
    [
        (jf.Chain(b=D, a=D), ["a", "b"], {}, [0, 1]),
        (jf.Chain(b=D, a=D), ["module.b", "module.a"], {}, [1, 0]),
        (jf.Chain(a=jf.SkipConnection(TWO, jf.add), b=D), ["b", "a.10", "a.9"], {}, [2, 1, 0]),
        (TWO, ["fc1", "fc2"], {"names": {0: "fc2"}}, [1, 0]),
        (
            jf.Chain(TWO, TWO),
            ["a.0", "a.1", "b.0", "b.1"],
            {"names": {"0": "b", (1, 0): "a.1"}},
            [2, 3, 1, 0],
        ),
        (jf.Chain(a=D, b=D), ["a", "b"], {"names": {"a": "b", "b": "a"}}, [1, 0]),
        (jf.Chain(b=D, a=D), ["0", "1"], {}, [1, 0]),
        (Swapped(D, D), ["0", "1"], {"names": {"first": "0"}}, [0, 1]),
        (jf.Chain(b=D, a=D), ["x.a", "x.b", "y"], {"names": {"": "x"}, "ignore": "y"}, [0, 1]),
        (jf.Chain(**SCALES), ["16", "32", "8"], {}, [0, 1, 2]),
        (jf.Parallel(jf.add, **SCALES), ["x.16", "x.32", "x.8"], {}, [0, 1, 2]),
        (jf.Chain(**SCALES), ["0", "1", "2"], {}, [1, 0, 2]),
        (jf.Chain(**SCALES), ["a", "b", "c"], {"names": {"16": "c", 32: "a"}}, [2, 0, 1]),
        (jf.Chain(**{"1": TWO, "0": TWO}), ["0.0", "0.1", "1.0", "1.1"], {}, [0, 1, 2, 3]),
        (TWO, ["fc"], {"names": {0: "fc", 1: "fc"}}, [0, 0]),
        (D, ["head.0", "head.1", "heads", "x.y.z"], {"ignore": ["head", "*.z"]}, [2]),
    ],
)
def test_which_module_goes_where(model, keys, options, expected):
    assert sources(model, linears(*keys), **options) == expected


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
def test_a_file_with_tied_weights(tmp_path, dtype):
    table = normal(5, 4).astype(dtype)
    safetensors.numpy.save_file(
        {"a.weight": table}, tmp_path / "net", {"b.weight": "a.weight", "format": "pt"}
    )
    model = jf.Chain(a=jf.Embedding(5, 4), b=jf.Dense(4, 5, bias=False))
    params = params_from_torch(model, tmp_path / "net", TOKENS)
    for weight in params["a"]["weight"], params["b"]["weight"].T:
        np.testing.assert_array_equal(weight, table.astype(np.float32), strict=True)


def test_a_layout_that_nothing_tells_is_asked_for():
    model, theirs = jf.Chain(jf.flatten, jf.Dense(24, 3)), numpy_torch.Linear(24, 3)
    expected = theirs(LINES.reshape(2, 24))
    with pytest.raises(ValueError, match=r"flatten at model\[0\] .* pass layout=\{'0': \.\.\.\}"):
        check(model, theirs.state_dict(), LINES, expected)
    check(model, theirs.state_dict(), Channels(LINES), expected, layout="image")
    check(model, theirs.state_dict(), LINES, expected, layout="sequence")
    check(model, theirs.state_dict(), LINES.reshape(2, 4, 6, 1), expected)


def test_only_a_layout_for_a_path_overrules_the_layers():
    model, theirs = jf.Chain(POOL, jf.flatten, jf.Dense(24, 3)), numpy_torch.Linear(24, 3)
    first, last = (theirs(x.reshape(2, 24)) for x in (IMAGES, np.moveaxis(IMAGES, 1, -1)))
    check(model, theirs.state_dict(), Channels(IMAGES), first, layout="sequence")
    check(model, theirs.state_dict(), Channels(IMAGES), last, layout={1: "sequence"})


def to_tokens(x):
    return x.reshape(len(x), -1, x.shape[-1])


def test_patches_that_became_tokens_need_a_layout():
    model, theirs = jf.Chain(POOL, to_tokens, jf.flatten, jf.Dense(24, 3)), numpy_torch.Linear(24, 3)
    expected = theirs(IMAGES.reshape(2, 2, 12).swapaxes(1, 2).reshape(2, 24))
    with pytest.raises(ValueError, match=r"pass layout=\{'2': \.\.\.\}"):
        check(model, theirs.state_dict(), Channels(IMAGES), expected)
    check(model, theirs.state_dict(), Channels(IMAGES), expected, layout="sequence")


class Keypoints(jf.Composite):
    body: jf.Layer
    head: jf.Layer

    def compose(self, layers, x):
        return layers.head(jf.flatten(layers.body(x))).reshape(-1, 5, 2)


@pytest.mark.parametrize(
    "model, wrong, message, right",
    [
        (
            jf.Chain(jf.flatten, jf.Dense(24, 10), lambda y: y.reshape(-1, 5, 2)),
            "image",
            r"pass layout=\{'0': \.\.\., '2': \.\.\.\}",
            {0: "image", 2: "sequence"},
        ),
        (Keypoints(POOL, jf.Dense(24, 10)), None, r"pass layout=\{'': \['image', \.\.\.\]\}", "sequence"),
        (
            Keypoints(POOL, jf.Dense(24, 10)),
            {"": "sequence"},
            r"shapes \[\(3, 4, 2\), \(5, 2\)\].* a list",
            {"": ["image", "sequence"]},
        ),
    ],
)
def test_one_layout_never_settles_two_places(model, wrong, message, right):
    theirs = numpy_torch.Linear(24, 10)
    expected = theirs(IMAGES.reshape(2, 24)).reshape(2, 5, 2)
    with pytest.raises(ValueError, match=message):
        check(model, theirs.state_dict(), Channels(IMAGES), expected, layout=wrong)
    check(model, theirs.state_dict(), Channels(IMAGES), expected, layout=right)


class Auxiliary(jf.Composite):
    head: jf.Layer
    aux: jf.Layer

    def compose(self, layers, x):
        return layers.head(x) + (layers.aux(x) if layers.training else 0)


def test_layers_that_run_only_in_training_are_reordered():
    nn, dense = numpy_torch, jf.Dense(24, 3)
    model = jf.Chain(POOL, jf.flatten, Auxiliary(dense, jf.Chain(Offset(), dense)))
    aux = nn.Sequential(nn.Net(lambda m, x: x + m.offset, offset=nn.Parameter(normal(24))), nn.Linear(24, 3))
    theirs = nn.Net(lambda m, x: m.head(x) + m.aux(x), head=nn.Linear(24, 3), aux=aux)
    x, state_dict = np.moveaxis(IMAGES, 1, -1), theirs.state_dict()
    y, _ = model.apply(params_from_torch(model, state_dict, x), x, training=True)
    np.testing.assert_allclose(y, theirs(IMAGES.reshape(2, 24)), atol=2e-5, rtol=0)
    # The head runs in both modes, which doesn't make it tied.
    copies = {f"copy.{field}": state_dict[f"head.{field}"] for field in ("weight", "bias")}
    with pytest.raises(ValueError, match="left over:\n  'copy.weight'"):
        params_from_torch(model, state_dict | copies, x)


def test_weights_with_their_inputs_first_are_listed():
    model = jf.Chain(c_fc=jf.Dense(4, 3), c_proj=jf.Dense(3, 3, bias=False))
    first, bias, second = normal(4, 3), normal(3), normal(3, 3)
    state_dict = {"mlp.c_fc.weight": first, "mlp.c_fc.bias": bias, "mlp.c_proj.weight": second}
    expected = (VECTORS @ first + bias) @ second
    with pytest.raises(ValueError, match="in transposed=, the square ones too"):
        check(model, state_dict, VECTORS, expected)
    check(model, state_dict, VECTORS, expected, transposed=["*.c_*", "mlp.c_proj"])


def test_a_padding_index_needs_a_row_of_zeros():
    model, table = jf.Embedding(5, 4, padding_idx=1), normal(5, 4)
    with pytest.raises(ValueError, match="gives zeros for the index 1.* leave out padding_idx"):
        check(model, {"weight": table}, TOKENS, table[TOKENS])
    table[1] = 0
    check(model, {"weight": table}, TOKENS, table[TOKENS])


def test_padded_sequences_may_be_the_example():
    model, nn = jf.Chain(jf.Dense(4, 4, jf.tanh), jf.LSTM(4, 3), jf.last_step), numpy_torch
    theirs = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.LSTM(4, 3))
    check(model, theirs.state_dict(), jf.Padded(STEPS, np.array([6, 2])), theirs(STEPS)[0][[0, 1], [5, 1]])


SQUARE = np.zeros((1, 4, 4, 4))
LSTMS = numpy_torch.LSTM(4, 4, bidirectional=True).state_dict()


@pytest.mark.parametrize(
    "model, state_dict, x, message",
    [
        (
            TWO,
            linears("fc1", "fc2"),
            VECTORS,
            r"which of PyTorch's 'fc1', 'fc2' .* names=\{'0': \.\.\., '1': \.\.\.\}$",
        ),
        (jf.Chain(**SCALES), linears("8", "9", "10"), VECTORS, "which of PyTorch's '8', '9', '10'"),
        (jf.Parallel(jf.add, **SCALES), linears("0", "1", "2"), VECTORS, "which of PyTorch's '0', '1', '2'"),
        (TWO, linears("a.0", "b.1"), VECTORS, "which of PyTorch's 'a.0', 'b.1'"),
        (Swapped(D, D), linears("0", "1"), VECTORS, "which of PyTorch's '0', '1'"),
        (jf.Parallel(jf.subtract, b=D, a=D), linears("0", "1"), VECTORS, "which of PyTorch's '0', '1'"),
        (Doubled(4, 4), linears("a"), VECTORS, "a subclass with code of its own"),
        (jf.Chain(a=D, b=D), linears("a"), VECTORS, r"no match:\n.* at model\['b'\] needs 'weight' \(4, 4\)"),
        (jf.Chain(a=D), linears("a", "b"), VECTORS, r"left over:\n  'b.weight' \(4, 4\), 'b.bias' \(4,\)"),
        (jf.Chain(a=D), linears("a") | linears("b"), VECTORS, "left over:\n  'b.weight'"),
        (D, linears("a", size=3), VECTORS, r"needs 'weight' \(4, 4\), .* got 'a.weight' \(3, 3\)"),
        (jf.Dense(4, 4, bias=False), linears("a"), VECTORS, r"needs 'weight' \(4, 4\), but got .* 'a.bias'"),
        (jf.Chain([jf.LSTM(4, 4)] * 2), LSTMS, STEPS, r"model\[1\] needs .* got 'weight_ih_l0_reverse'"),
        (jf.GRU(4, 2), numpy_torch.GRU(4, 2).state_dict(), STEPS, "use jf.interop.TorchGRU$"),
        (jf.GRUv3(4, 2), {}, STEPS, "no layer of PyTorch's"),
        (Offset("weight"), {}, np.zeros((1, 4, 4)), "may have PyTorch's axes or those of our layers"),
        (jf.Chain(POOL, jf.flatten, lambda x: x[:, 1:].sum()), {}, SQUARE, r"model\[2\] .* order of the"),
        (jf.Chain(POOL, jf.flatten, lambda x: (x * np.arange(64)[None]).sum()), {}, SQUARE, "order of the"),
        (jf.Chain(POOL, jf.flatten), {}, SQUARE, r"model\[1\] .* order of the features"),
        (jf.Chain(POOL, jf.flatten, jf.LayerNorm(64, jf.glu, affine=False)), {}, SQUARE, "glu at .* order"),
        (jf.Chain(POOL, lambda x: x.reshape(1, 4, 16)), {}, SQUARE, "mixes the channels with some"),
        (jf.Chain(POOL, jf.LayerNorm(4, affine=False), jf.flatten), {}, SQUARE, "pass layout="),
        (jf.Chain(POOL, to_tokens, jf.InstanceNorm(4), jf.flatten), {}, SQUARE, "pass layout="),
        (jf.Chain(D, jf.InstanceNorm(4), jf.flatten), linears("a"), STEPS, "pass layout="),
        (jf.LayerNorm(4, 4), {"weight": normal(4, 4), "bias": normal(4, 4)}, SQUARE[0], "pass layout="),
        (D, "net.pth", VECTORS, "pass torch.load"),
        (D, __file__, VECTORS, "not a safetensors file"),
    ],
)
def test_what_does_not_match_is_named(model, state_dict, x, message):
    with pytest.raises(ValueError, match=message):
        params_from_torch(model, state_dict, x)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"names": {2: "a"}}, "names= has '2', but the model has no arrays there"),
        ({"names": {0: "c"}}, "names= has 'c', but the state_dict .* at 'a', 'b'"),
        ({"ignore": "c"}, "ignore= has 'c'"),
        ({"transposed": "c"}, "transposed= has 'c'"),
        ({"layout": "NCHW"}, "layout must be one of"),
        ({"layout": {0: "NCHW"}}, "layout must be one of"),
        ({"layout": {2: "image"}}, "layout= has '2'"),
    ],
)
def test_a_mistaken_option_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        sources(TWO, linears("a", "b"), **options)


def test_a_module_or_a_whole_checkpoint_is_no_state_dict():
    with pytest.raises(TypeError, match=r"expected module.state_dict\(\)"):
        sources(D, numpy_torch.Linear(4, 4))
    with pytest.raises(TypeError, match="'model' is a dict.* whole checkpoint"):
        sources(D, {"epoch": 3, "model": linears("a")})


@pytest.mark.parametrize("dtype", ["int8", "complex64"])
def test_quantised_and_complex_weights_are_refused(dtype):
    with pytest.raises(TypeError, match=f"'a.weight' holds {dtype}"):
        sources(D, linears("a") | {"a.weight": np.ones((4, 4), dtype)})


def test_a_file_of_floats_that_numpy_lacks_is_refused(tmp_path):
    safetensors.numpy.save_file({"weight": np.ones((4, 4), jnp.float8_e4m3fn)}, tmp_path / "net")
    with pytest.raises(ValueError, match="holds arrays of float8_e4m3fn"):
        sources(D, tmp_path / "net")


def test_pytorchs_own_layers_train():
    model = jf.Chain(TorchGRU(4, 3), PReLU(3), jf.last_step)
    x = jf.Padded(STEPS, np.array([6, 2]))
    run = jf.train(model, start := model.init(0), jf.mse, (x, np.ones((2, 3))), jf.Descent(0.1), epochs=2)
    assert all((new != old).any() for new, old in zip(*map(jax.tree.leaves, (run.params, start))))


def test_pytorchs_own_layers_load_without_their_model(tmp_path):
    model = jf.Chain(TorchGRU(4, 3), PReLU(3), jf.Recurrence(TorchGRUCell(3, 2)))
    jf.save(tmp_path / "net", model, model.init(0))
    assert jf.load(tmp_path / "net")[0] == model
