"""Convolutions, pools and resampling against loops in NumPy, over options drawn at random."""

import itertools
import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxflux as jf

ranks = st.integers(1, 3)


def per_axis(data, length, least, most):
    return data.draw(st.tuples(*[st.integers(least, most)] * length))


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def random_params(layer):
    return jax.tree.map(lambda p: normal(*p.shape), jax.eval_shape(lambda: layer.init(0)))


def draw_pad(data, rank, same, most=3):
    """`pad` in one of its four forms, and the (low, high) pairs that it means."""
    form = data.draw(st.sampled_from(["each side", "each axis", "one", "same"]))
    if form == "same":
        return jf.SamePad(), [(math.ceil(total / 2), math.floor(total / 2)) for total in same]
    pad = per_axis(data, 2 * rank, 0, most)
    if form == "each side":
        return pad, [pad[2 * axis : 2 * axis + 2] for axis in range(rank)]
    return (pad[0], [pad[:1] * 2] * rank) if form == "one" else (pad[:rank], [(p, p) for p in pad[:rank]])


def taps(x, kernel, stride, dilation):
    """For each position in the kernel, the view of `x` that it meets."""
    out = [(n - d * (k - 1) - 1) // s + 1 for n, k, s, d in zip(x.shape[1:-1], kernel, stride, dilation)]
    for tap in np.ndindex(*kernel):
        spans = [slice(t * d, t * d + (m - 1) * s + 1, s) for t, d, m, s in zip(tap, dilation, out, stride)]
        yield tap, x[:, *spans]


def block_diagonal(matrix, groups):
    """An (in // groups, out) slice of a kernel as the full (in, out) matrix."""
    rows, columns = len(matrix), matrix.shape[1] // groups
    return np.tile(matrix, (groups, 1)) * np.kron(np.eye(groups), np.ones((rows, columns)))


@settings(max_examples=30)
@given(st.data(), ranks, st.sampled_from([jf.Conv, jf.CrossCor, jf.DepthwiseConv]))
def test_convolutions(data, rank, kind):
    kernel, stride, dilation = (per_axis(data, rank, 1, most) for most in (4, 3, 2))
    groups, inputs, outputs = per_axis(data, 3, 1, 3)
    inputs, options = (1, {}) if kind is jf.DepthwiseConv else (inputs, {"groups": groups})
    reach = [d * (k - 1) for d, k in zip(dilation, kernel)]
    pad, pairs = draw_pad(data, rank, reach)
    layer = kind(
        kernel, groups * inputs, groups * outputs, stride=stride, dilation=dilation, pad=pad, **options
    )
    x, params = normal(2, *np.add(reach, per_axis(data, rank, 1, 4)), groups * inputs), random_params(layer)
    weight = params["weight"] if kind is jf.CrossCor else np.flip(params["weight"], range(rank))
    views = taps(np.pad(x, [(0, 0), *pairs, (0, 0)]), kernel, stride, dilation)
    wanted = sum(view @ block_diagonal(weight[tap], groups) for tap, view in views) + params["bias"]
    np.testing.assert_allclose(layer(params, x), wanted, atol=1e-4)


@settings(max_examples=25)
@given(st.data(), ranks)
def test_transposed_convolution_spreads_each_input(data, rank):
    kernel, stride, dilation = (per_axis(data, rank, 1, most) for most in (4, 3, 2))
    (groups, inputs, outputs), outpad = per_axis(data, 3, 1, 3), per_axis(data, rank, 0, 2)
    pad, pairs = draw_pad(data, rank, [d * (k - s) for d, k, s in zip(dilation, kernel, stride)], most=2)
    options = {"stride": stride, "dilation": dilation, "pad": pad, "outpad": outpad, "groups": groups}
    layer = jf.ConvTranspose(kernel, groups * inputs, groups * outputs, **options)
    space, params = per_axis(data, rank, 5, 6), random_params(layer)
    x = normal(2, *space, groups * inputs)
    full = [(n - 1) * s + d * (k - 1) + 1 for n, s, d, k in zip(space, stride, dilation, kernel)]
    spread = np.zeros((2, *full, groups * outputs))
    for tap, view in taps(spread, kernel, stride, dilation):
        view += x @ block_diagonal(np.flip(params["weight"], range(rank))[tap], groups).T
    roomy = np.pad(spread, [(0, 0), *[(4, 4)] * rank, (0, 0)])
    kept = [slice(4 + low, 4 + n - high + extra) for n, (low, high), extra in zip(full, pairs, outpad)]
    np.testing.assert_allclose(layer(params, x), roomy[:, *kept] + params["bias"], atol=1e-4)


@settings(max_examples=25)
@given(st.data(), ranks, st.booleans())
def test_pools(data, rank, takes_maximum):
    window = per_axis(data, rank, 2, 4)
    stride = data.draw(st.none() | st.tuples(*[st.integers(1, 4)] * rank))
    pad, pairs = draw_pad(data, rank, [size - 1 for size in window], most=1)
    kind, reduce, filler = (jf.MaxPool, np.max, -np.inf) if takes_maximum else (jf.MeanPool, np.mean, 0)
    x = normal(2, *np.add(window, per_axis(data, rank, 0, 4)), 3)
    padded = np.pad(x, [(0, 0), *pairs, (0, 0)], constant_values=filler)
    wanted = reduce([view for _, view in taps(padded, window, stride or window, [1] * rank)], axis=0)
    np.testing.assert_allclose(kind(window, pad=pad, stride=stride)({}, x), wanted, atol=1e-6)


@pytest.mark.parametrize("space, size", [((11,), (4,)), ((7, 4, 5), (2, 4, 1))])
def test_adaptive_and_global_pools(space, size):
    x, stride = normal(2, *space, 3), np.floor_divide(space, size)
    views = [view for _, view in taps(x, space - (np.array(size) - 1) * stride, stride, [1] * len(size))]
    axes = tuple(range(1, x.ndim - 1))
    np.testing.assert_array_equal(jf.AdaptiveMaxPool(size)({}, x), np.max(views, axis=0))
    np.testing.assert_allclose(jf.AdaptiveMeanPool(size)({}, x), np.mean(views, axis=0), atol=1e-6)
    np.testing.assert_array_equal(jf.GlobalMaxPool()({}, x), x.max(axes, keepdims=True))
    np.testing.assert_allclose(jf.GlobalMeanPool()({}, x), x.mean(axes, keepdims=True), atol=1e-6)


@pytest.mark.parametrize("layer", [jf.MeanPool((40, 40)), jf.AdaptiveMeanPool((1, 1)), jf.GlobalMeanPool()])
def test_a_long_sum_is_not_cut_short_in_bfloat16(layer):
    assert layer({}, jf.bf16(np.ones((1, 40, 40, 1)))).item() == 1


def test_flatten_does_not_stack_a_tuple_of_outputs():
    with pytest.raises(jf.SizeError, match=r"flatten at model\[1\] expects one array, but got a tuple"):
        jf.Chain(jf.RNNCell(2, 3), jf.flatten).init(0, np.ones((2, 2)))


def test_a_weight_for_another_kernel_is_refused():
    with pytest.raises(jf.SizeError, match=r"is \(5, 1, 2\), but should be \(3, 1, 2\)"):
        jf.Conv((3,), 1, 2)(random_params(jf.Conv((5,), 1, 2)), np.ones((1, 8, 1)))


@given(st.data(), ranks, st.booleans())
def test_interpolation(data, rank, align_corners):
    space, size = per_axis(data, rank, 1, 5), per_axis(data, rank, 1, 9)
    x = wanted = normal(2, *space, 2)
    for axis, (n, m) in enumerate(zip(space, size), start=1):
        at = np.arange(m) * (n - 1) / max(m - 1, 1) if align_corners else (np.arange(m) + 0.5) * n / m - 0.5
        wanted = np.apply_along_axis(lambda line, at=at: np.interp(at, range(len(line)), line), axis, wanted)
    layer = jf.Upsample(["linear", "bilinear", "trilinear"][rank - 1], size=size, align_corners=align_corners)
    np.testing.assert_allclose(layer({}, x), wanted, atol=1e-5)


def test_upsample_takes_fluxs_forms():
    assert jf.Upsample(2, "bilinear") == jf.Upsample("bilinear", scale=2) == jf.Upsample(2, mode="bilinear")
    assert jf.outputsize(jf.Upsample(1.5, "bilinear"), (1, 5, 4, 2)) == (1, 7, 6, 2)
    x = normal(2, 2, 3, 2, 1)
    np.testing.assert_array_equal(jf.Upsample((2, 1, 3))({}, x), np.kron(x, np.ones((1, 2, 1, 3, 1))))


def test_pixel_shuffle_in_three_dimensions():
    x = normal(2, 2, 3, 1, 16)
    y = np.asarray(jf.PixelShuffle(2)({}, x))
    for a, b, c in itertools.product(range(2), repeat=3):
        np.testing.assert_array_equal(y[:, a::2, b::2, c::2], x[..., a + 2 * b + 4 * c :: 8])


@pytest.mark.parametrize(
    "layer, shape, message",
    [
        (jf.Conv((3, 3), 1, 2), (8, 8, 1), r"axes \(batch, d1, d2, channels\), but got shape \(8, 8, 1\)"),
        (jf.Conv((3, 3), 3, 2), (5, 3, 8, 8), "expects 3 channels .* got 8.*transpose"),
        (jf.Conv((3,), 1, 2, dilation=3, pad=1), (1, 4, 1), r"spans \(7,\), .* only spans \(6,\)"),
        (jf.MaxPool((2, 2)), (1, 1, 4, 3), r"spans \(2, 2\), .* only spans \(1, 4\)"),
        (jf.ConvTranspose((2,), 1, 1, pad=2), (1, 3, 1), "cuts off more padding"),
        (jf.Conv((3,), jf.auto, 4, groups=2), (1, 5, 3), "3 input and 4 output channels equally among 2"),
        (jf.Upsample(size=(5,)), (1, 2, 1), "no multiple"),
    ],
)
def test_inputs_that_do_not_fit(layer, shape, message):
    with pytest.raises(jf.SizeError, match=message):
        layer.init(0, np.zeros(shape))


@pytest.mark.parametrize(
    "code, message",
    [
        ("Conv(3, 1, 8)", r"such as \(3,\) or \(3, 3\), but is 3"),
        ("Conv((3, 3), 1, 8, pad='same')", r"pad must be SamePad\(\), an integer"),
        ("Conv((3, 3), 1, 8, pad=(1, 1, 1))", "a tuple of 2 or 4"),
        ("Conv((3,), 1, 8, stride=0)", "stride must be an integer of at least 1"),
        ("DepthwiseConv((3,), 3, 4)", "among 3 groups"),
        ("MaxPool((2, 0))", "window must be a positive integer"),
        ("Upsample(1.5)", "scale must be a positive integer"),
        ("Upsample(2, size=4)", "one scale or one size"),
        ("Upsample(2, 'cubic')", "mode must be one of"),
    ],
)
def test_options_that_make_no_sense(code, message):
    with pytest.raises(ValueError, match=message):
        eval(code, dict(vars(jf)))
