"""Each kernel against `jax.lax`, on random shapes and options, for 16, 8 and 4 lanes."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from both_forms import DRAWS, assert_same, assert_same_derivatives, machines, normal
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

import jaxflux as jf
from jaxflux import kernels
from jaxflux.kernels import choice
from jaxflux.kernels.cpu import products

ACTIVATIONS = [jf.identity, jf.relu, jf.tanh, jf.sigmoid, jf.gelu, jf.swish, jf.leakyrelu, jnp.cos]
activations = st.sampled_from(ACTIVATIONS)


def per_axis(draw, rank, low, high):
    return tuple(draw(st.integers(low, high)) for _ in range(rank))


@st.composite
def convolutions(draw):
    rank, groups = draw(st.sampled_from([1, 2, 2, 2, 3])), draw(st.sampled_from([1, 1, 1, 2, 19]))
    channels = [1, 2, 3] if groups > 2 else [1, 3, 7, 16, 18, 37, 70]
    batch, inputs, outputs = (draw(st.sampled_from(sizes)) for sizes in ([1, 2, 5, 17], channels, channels))
    options = {
        "stride": per_axis(draw, rank, 1, 3),
        "pad": per_axis(draw, 2 * rank, 0, 3),
        "dilation": per_axis(draw, rank, 1, 2),
        "groups": groups,
        "bias": draw(st.booleans()),
    }
    kind, kernel = (
        draw(st.sampled_from([jf.Conv, jf.CrossCor, jf.ConvTranspose])),
        per_axis(draw, rank, 1, 9 - 2 * rank),
    )
    if kind is jf.ConvTranspose:
        options["outpad"] = per_axis(draw, rank, 0, 2)
    layer = kind(kernel, inputs * groups, outputs * groups, draw(activations), **options)
    return layer, (batch, *per_axis(draw, rank, 1, (70, 14, 6)[rank - 1]), inputs * groups)


def by_lax(layer, params, x):
    each = lambda value: tuple(np.broadcast_to(value, x.ndim - 2).tolist())
    layer = layer._with_fields(
        **{n: each(v) for n, v in vars(layer).items() if n in ("stride", "dilation", "outpad")}
    )
    space, weight = "XYZ"[: x.ndim - 2], params["weight"]
    weight = weight if isinstance(layer, jf.CrossCor) else jnp.flip(weight, range(len(space)))
    layout = f"N{space}C", f"{space}IO", f"N{space}C"

    def correlate(x, pad):
        # Padded by itself, as XLA can read outside the input where a gradient's padding is negative.
        x = lax.optimization_barrier(lax.pad(x, 0.0, [(0, 0, 0), *((*sides, 0) for sides in pad), (0, 0, 0)]))
        return lax.conv_general_dilated(
            x, weight, layer.stride, "VALID", None, layer.dilation, layout, layer.groups
        )

    if isinstance(layer, jf.ConvTranspose):
        pad = [(low, high - more) for (low, high), more in zip(layer.padding, layer.outpad)]
        options = zip(x.shape[1:], layer.stride, layer.dilation, layer.kernel, pad)
        shape = (
            len(x),
            *((n - 1) * s + d * (k - 1) + 1 - sum(p) for n, s, d, k, p in options),
            layer.out_channels,
        )
        [y] = jax.vjp(lambda y: correlate(y, pad), jnp.zeros(shape))[1](x)
    else:
        y = correlate(x, layer.padding)
    return layer.activation(y + jnp.broadcast_to(params["bias"], y.shape) if layer.bias else y)


def fits(layer, shape):
    try:
        return jf.outputsize(layer, shape)
    except jf.SizeError:
        return False


def assert_as_lax(layer, shape, machine):
    params = jax.tree.map(lambda a: normal(a.shape)[0] / np.sqrt(a[..., 0].size, dtype="f"), layer.init(0))
    assert_same_derivatives(
        layer, params, *normal(shape), reference=lambda *a: by_lax(layer, *a), machine=machine
    )


@settings(max_examples=DRAWS or 20)
@given(convolutions(), machines)
def test_convolutions(case, machine):
    assume(fits(*case))
    assert_as_lax(*case, machine)


@settings(max_examples=DRAWS or 12)
@given(convolutions())
def test_convolutions_without_kernels(case):
    assume(fits(*case))
    with mock.patch.object(choice, "find_host", lambda: None):
        assert_as_lax(*case, None)


@settings(max_examples=DRAWS or 8)
@given(st.data(), st.sampled_from([jf.Conv, jf.CrossCor, jf.ConvTranspose]), activations, machines)
def test_winograd_s_form(data, kind, activation, machine):
    (inputs, outputs), pad = per_axis(data.draw, 2, 1, 50), per_axis(data.draw, 4, 0, 3)
    layer = kind((3, 3), inputs, outputs, activation, pad=pad, bias=data.draw(st.booleans()))
    shape = data.draw(st.integers(1, 5)), *per_axis(data.draw, 2, 5, 14), inputs
    with mock.patch.object(products, "_WORTH_TRANSFORMS", np.inf):
        assert_as_lax(layer, shape, machine)
        program = jax.jit(jax.grad(lambda *args: layer(*args).sum(), (0, 1))).lower(
            layer.init(0), *normal(shape)
        )
    assert "winogradweightgradient" in program.as_text() and "jaxflux_contraction" not in program.as_text()


@pytest.mark.parametrize("channels", [2, 48])
def test_a_nan_spoils_only_the_outputs_that_read_it(channels):
    layer, [x] = jf.Conv((3, 3), channels, channels, pad=1), normal((8, 16, 16, channels))
    x[0, 5, 8, 1] = x[3, 0, 15, 0] = np.nan
    np.testing.assert_array_equal(
        np.isnan(layer(layer.init(0), x)), np.isnan(by_lax(layer, layer.init(0), x))
    )


@st.composite
def pools(draw):
    rank = draw(st.integers(1, 3))
    window = per_axis(draw, rank, 1, 5)
    stride = window if draw(st.booleans()) else per_axis(draw, rank, 1, 3)
    pad = tuple((draw(st.integers(0, size - 1)), draw(st.integers(0, size - 1))) for size in window)
    shape = (
        draw(st.sampled_from([1, 3, 17])),
        *per_axis(draw, rank, 5, 9),
        draw(st.sampled_from([1, 5, 35])),
    )
    return shape, window, stride, pad


@settings(max_examples=DRAWS or 15)
@given(pools(), machines)
def test_pools_with_many_ties(case, machine):
    shape, *options = case
    both = lambda x: (kernels.max_pool(x, *options), kernels.mean_pool(x, *options))
    assert_same_derivatives(both, *normal(shape), machine=machine)
    assert_same(jax.grad(lambda x: jnp.sin(both(x)[0]).sum()), normal(shape)[0].round(), machine=machine)


def test_a_nan_reaches_the_maximum():
    pooled = jf.MaxPool((2,))({}, [[[1], [np.nan], [np.nan], [1], [-np.inf], [-np.inf]]])
    np.testing.assert_array_equal(pooled.ravel(), [np.nan, np.nan, -np.inf])


@settings(max_examples=DRAWS or 20)
@given(
    st.sampled_from([(), (1,), (5,), (70,), (13, 9), (1000,)]),
    st.sampled_from([1, 3, 40, 300, 1030]),
    st.sampled_from([1, 4, 16, 33, 200]),
    st.sampled_from([*ACTIVATIONS, jf.softmax, jnp.cumsum]),
    machines,
)
def test_dense(rows, inputs, outputs, activation, machine):
    x, weight, bias = normal((*rows, inputs), (inputs, outputs), (outputs,))
    reference = lambda x, w, b: activation(jnp.dot(x, w) + jnp.broadcast_to(b, (*rows, outputs)))
    function = lambda *args: kernels.affine(*args, activation)
    assert_same_derivatives(function, x, weight / inputs**0.5, bias, reference=reference, machine=machine)


@settings(max_examples=DRAWS or 8)
@given(st.integers(1, 5), st.integers(1, 3), *[st.sampled_from([1, 5, 24, 67])] * 3, st.booleans(), machines)
def test_attention(batch, heads, queries, keys, size, is_masked, machine):
    mask = (
        (np.arange(queries * keys).reshape(queries, keys) % 3 > 0)
        | (np.arange(keys) == 0)[None]
        | (not is_masked)
    )

    def reference(*qkv):
        split = (a.reshape(batch, -1, heads, size) for a in qkv)
        return jax.nn.dot_product_attention(*split, mask=mask).reshape(batch, queries, -1)

    function = lambda *qkv: jf.dot_product_attention(*qkv, mask=mask if is_masked else None, nheads=heads)[0]
    args = normal(*((batch, length, heads * size) for length in (queries, keys, keys)))
    assert_same_derivatives(function, *args, reference=reference, machine=machine)


@settings(max_examples=DRAWS or 12)
@given(
    st.sampled_from([(1,), (3,), (2, 2)]),
    st.integers(1, 3),
    st.sampled_from([9, 32, 50, 96, 150, 300]),
    st.sampled_from([(3, 16), (24, 5), (32, 32)]),
    st.booleans(),
    st.none() | st.tuples(*[st.booleans()] * 4),
    machines,
)
def test_attention_in_one_kernel(batch, heads, steps, sizes, is_causal, mask_varies, machine):
    inner = tuple(heads * size for size in sizes)
    layer = jf.MultiHeadAttention(7, inner, nheads=heads, causal=is_causal, return_weights=False)
    allowed = np.tri(steps, dtype=bool) | (not is_causal)
    masks = []
    if mask_varies:
        whole = *batch[-1:], heads, steps, steps
        masks = [normal([n if varies else 1 for n, varies in zip(whole, mask_varies)])[0] > -0.5]
        allowed = allowed & masks[0]

    def reference(params, x):
        q, k, v = (
            (x @ params[n]["weight"]).reshape(*batch, steps, heads, -1) for n in ("query", "key", "value")
        )
        logits = jnp.einsum("...qhd,...khd->...hqk", q, k) / sizes[0] ** 0.5
        seen = np.broadcast_to(allowed, logits.shape)
        weights = jax.nn.softmax(jnp.where(seen, logits, -1e9)) * seen
        return (
            jnp.einsum("...hqk,...khd->...qhd", weights, v).reshape(*batch, steps, -1)
            @ params["output"]["weight"]
        )

    function, [x] = lambda params, x: layer(params, (x, *masks)), normal((*batch, steps, 7))
    assert_same_derivatives(function, layer.init(0), x, reference=reference, machine=machine)


def test_attention_s_memory_grows_only_as_the_sequence_does():
    layer = jf.MultiHeadAttention(16, nheads=2, causal=True)
    gradient = jax.jit(jax.grad(lambda params, x: jnp.sin(layer.apply(params, x)[0][0]).sum()))
    program = gradient.lower(layer.init(0), np.zeros((1, 8192, 16), "f")).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8192 * 4000


@settings(max_examples=DRAWS or 20)
@given(
    st.sampled_from([(9001,), (13, 31, 11), (64, 48)]),
    st.sampled_from([3, 6, 16, 23, 80, 131]),
    st.sampled_from(["rows", "given", "within"]),
    st.booleans(),
    activations,
    machines,
)
def test_normalisation(rows, width, kind, is_affine, activation, machine):
    axes = (len(rows),) if kind == "within" else tuple(range(len(rows)))
    # A kink would turn the last bit of a mean into a whole gradient.
    activation = jf.tanh if activation in (jf.relu, jf.leakyrelu) and kind != "given" else activation

    def function(x, scale, bias):
        given = (bias, 1 + scale**2) if kind == "given" else None
        return kernels.normalise(x, axes, given, 0.01, (scale, bias) if is_affine else None, activation)[0]

    def reference(x, scale, bias):
        with jax.numpy_rank_promotion("allow"):
            mean, variance = (
                (bias, 1 + scale**2)
                if kind == "given"
                else (x.mean(axes, keepdims=True), x.var(axes, keepdims=True))
            )
            z = (x - mean) / jnp.sqrt(variance + 0.01)
            return activation(z * scale + bias if is_affine else z)

    assert_same_derivatives(
        function, *normal((*rows, width), (width,), (width,)), reference=reference, machine=machine
    )


@pytest.mark.parametrize("first", [0, 1e4])
def test_a_variance_keeps_its_digits_beside_a_large_mean_and_an_outlier(first):
    x = normal((60_000, 5))[0] + np.float32(1000)
    x[:10] += first
    _, (mean, variance) = jax.jit(lambda x: kernels.normalise(x, (0,), None, 0, None, jf.identity))(x)
    np.testing.assert_allclose(mean, x.mean(0, float), rtol=2e-7)
    np.testing.assert_allclose(variance, x.var(0, float), rtol=2e-5)


@pytest.mark.parametrize(
    ("activation", "exact"),
    [
        (jf.tanh, np.tanh),
        (jf.sigmoid, lambda x: np.exp(-np.logaddexp(0, -x))),
        (jf.relu, lambda x: np.maximum(x, 0)),
    ],
)
def test_activations_in_kernels_are_exact_over_their_whole_range(activation, exact):
    sizes = np.r_[np.geomspace(1e-30, 1e30, 5000), np.linspace(0, 100, 5000), np.inf, np.nan]
    x = np.float32([*sizes, *-sizes])[:, None]
    found = jf.Dense(1, 1, activation)({"weight": np.ones((1, 1), "f"), "bias": np.zeros(1, "f")}, x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(found, exact(np.float64(x)), rtol=4e-7, atol=2e-38)


@settings(max_examples=DRAWS or 10)
@given(
    st.sampled_from([jf.LSTMCell, jf.GRUCell, jf.RNNCell]),
    st.sampled_from([(), (1,), (5,), (14,)]),
    st.sampled_from([23, 32, 70]),
    st.booleans(),
    machines,
)
def test_recurrent_layers(kind, batch, units, is_padded, machine):
    cell, steps = kind(3, units), 16
    lengths = np.arange(np.prod(batch, dtype=int)).reshape(batch) * 5 % steps if is_padded and batch else None
    state = jax.tree.map(lambda a: normal((*batch, units))[0], jf.initialstates(cell))

    def function(params, x, state):
        given = x if lengths is None else jf.Padded(x, lengths)
        return jf.Recurrence(cell, return_state=True)(params, (given, state))

    def reference(params, x, state):
        def step(state, t):
            y, new = cell(params, (x[..., t, :], state))
            is_real = True if lengths is None else (t < lengths)[:, None]
            return jax.tree.map(lambda a, b: jnp.where(is_real, a, b), new, state), y * is_real

        state, y = lax.scan(step, state, jnp.arange(steps))
        return jnp.moveaxis(y, 0, -2), state

    args = cell.init(0), *normal((*batch, steps, 3)), state
    assert_same_derivatives(function, *args, reference=reference, machine=machine)
