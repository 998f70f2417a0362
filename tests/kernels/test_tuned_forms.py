"""Each tuned kernel against its plain `jax.lax` form: in value, reverse mode and forward mode."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, PartitionSpec

import jaxflux as jf
from jaxflux import kernels
from jaxflux.kernels import hints, patches, winograd


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype("float32") for shape in shapes]


def in_both_forms(function, *args):
    results = []
    for tuned in True, False:
        with kernels.tuned_for_cpu(tuned), jax.default_matmul_precision("highest"):
            results.append(jax.jit(lambda *args: function(*args))(*args))
    return results


def assert_same(function, *args):
    for tuned, plain in zip(*map(jax.tree.leaves, in_both_forms(function, *args))):
        np.testing.assert_allclose(tuned, plain, rtol=0, atol=2e-5 * max(1, np.abs(plain).max()))


def assert_same_derivatives(function, *args):
    wave = lambda tree: jax.tree.map(
        lambda a: jnp.cos(jnp.arange(a.size, dtype=a.dtype)).reshape(a.shape), tree
    )

    def everything(*args):
        y, pull_back = jax.vjp(function, *args)
        return y, pull_back(wave(y)), jax.jvp(function, args, wave(args))[1]

    assert_same(everything, *args)


def per_axis(draw, rank, low, high):
    return tuple(draw(st.integers(low, high)) for _ in range(rank))


@st.composite
def convolutions(draw):
    rank, groups = draw(st.sampled_from([1, 2, 2, 2, 3])), draw(st.sampled_from([1, 1, 2, 3]))
    batch, inputs, outputs = (
        draw(st.sampled_from(sizes)) for sizes in ([1, 2, 5, 17], [1, 2, 7], [1, 3, 18])
    )
    kernel, ones = per_axis(draw, rank, 1, 7 - 2 * (rank - 1)), (1,) * rank
    steps, transposed = per_axis(draw, rank, 1, 3), draw(st.booleans())
    options = {
        "stride": ones if transposed else steps,
        "input_dilation": steps if transposed else None,
        "pad": tuple(zip(*(per_axis(draw, rank, -transposed, 3) for _ in "ab"))),
        "dilation": per_axis(draw, rank, 1, 2),
        "groups": groups,
    }
    x = (batch, *per_axis(draw, rank, 4, 30 // rank), inputs * groups)
    return options, normal(x, (*kernel, inputs, outputs * groups), (outputs * groups,))


@settings(max_examples=40)
@given(convolutions(), st.booleans())
def test_convolution(case, in_bands):
    options, args = case
    function = lambda *args: kernels.correlate(*args, activation=jf.tanh, **options)
    assume(jax.eval_shape(function, *args).size)
    with pytest.MonkeyPatch.context() as patch:
        if in_bands:
            patch.setattr(patches, "_BAND_NUMBERS", args[0].size // 2 + 1)
            jax.clear_caches()
        assert_same_derivatives(function, args[0], args[1] / 8, args[2])


@st.composite
def pools(draw):
    rank = draw(st.integers(1, 3))
    window = per_axis(draw, rank, 1, 4)
    stride = window if draw(st.booleans()) else per_axis(draw, rank, 1, 3)
    pad = tuple((draw(st.integers(0, size - 1)), draw(st.integers(0, size - 1))) for size in window)
    shape = (draw(st.sampled_from([1, 3, 17])), *per_axis(draw, rank, 4, 9), draw(st.sampled_from([1, 5])))
    return shape, window, stride, pad


@settings(max_examples=25)
@given(pools())
def test_pooling_with_many_ties(case):
    shape, *options = case
    both = lambda x: (kernels.max_pool(x, *options), kernels.mean_pool(x, *options))
    # In forward mode lax breaks ties in its own way, so only distinct values are compared there.
    assert_same_derivatives(both, *normal(shape))
    assert_same(jax.grad(lambda x: jnp.sin(both(x)[0]).sum()), normal(shape)[0].round())


@pytest.mark.parametrize("batch", [2, 17])
def test_large_windows(batch):
    options = (6, 7), (6, 7), ((0, 0), (1, 0))
    assert_same_derivatives(lambda x: kernels.mean_pool(x, *options), *normal((batch, 13, 14, 3)))
    assert_same(
        jax.value_and_grad(lambda x: jnp.sin(kernels.max_pool(x, *options)).sum()),
        normal((batch, 13, 14, 3))[0].round(),
    )


def test_a_nan_reaches_the_maximum():
    assert np.isnan(jf.MaxPool((2,))({}, [[[1], [np.nan], [np.nan], [1], [1], [2]]])).ravel().tolist() == [
        1,
        1,
        0,
    ]


@given(
    st.sampled_from([(), (1,), (5,), (70,), (3, 9)]),
    st.sampled_from([1, 3, 40, 300]),
    st.sampled_from([1, 4, 16, 33]),
    st.sampled_from([jf.relu, jf.softmax, jnp.cumsum]),
)
def test_dense(rows, inputs, outputs, activation):
    args = normal((*rows, inputs), (inputs, outputs), (outputs,))
    assert_same_derivatives(lambda *args: kernels.affine(*args, activation), *args)


MODELS = {
    "images": (
        jf.Chain(
            jf.Conv((3, 3), 2, 5, pad=1),
            jf.BatchNorm(5, jf.tanh),
            jf.MaxPool((2, 2)),
            jf.flatten,
            jf.Dense(45, 3),
        ),
        (6, 6, 2),
    ),
    "lstm": (jf.Chain(jf.LSTM(3, 4), jf.last_step), (5, 3)),
    "gru": (jf.Chain(jf.GRUv3(3, 4), jf.last_step), (5, 3)),
    "attention": (
        jf.Chain(jf.MultiHeadAttention(6, nheads=2, return_weights=False), jf.mean_over_time),
        (5, 6),
    ),
}


@pytest.mark.parametrize("batch", [3, 17])
@pytest.mark.parametrize("name", MODELS)
def test_second_derivatives_and_vmap_of_whole_models(name, batch):
    model, sample = MODELS[name]
    [x] = normal((2, batch, *sample))
    loss = lambda params, x: jf.logitcrossentropy(
        model.apply(params, x, training=True)[0], np.arange(batch) % 3
    )

    def everything(params, x):
        curvature = jax.jvp(lambda p: jax.grad(loss)(p, x[0]), (params,), (params,))
        penalty = jax.grad(lambda p: jnp.sum(jax.grad(loss, 1)(p, x[0]) ** 2))(params)
        return curvature, penalty, jax.vmap(jax.grad(loss), (None, 0))(params, x)

    assert_same(everything, model.init(0), x)


@pytest.mark.parametrize("cell", [jf.LSTMCell(3, 4), jf.GRUCell(3, 4), jf.GRUv3Cell(3, 4)])
def test_recurrence_against_a_python_loop(cell):
    [x], params = normal((2, 3, 3)), cell.init(0)

    def unrolled(params, x):
        state = jf.initialstates(cell)
        for step in range(3):
            y, state = cell(params, (x[:, step], state))
        return y

    def derivatives(function):
        gradient = jax.grad(lambda p: jnp.sin(function(p, x)).sum())
        return jax.jit(lambda p: jax.jvp(gradient, (p,), (p,)))(params)

    scanned = derivatives(lambda params, x: jf.Recurrence(cell)(params, x)[:, -1])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-5), scanned, derivatives(unrolled))


@given(st.integers(1, 30), st.integers(1, 6))
def test_first_largest(rows, classes):
    scores = normal((rows, classes))[0].round()
    expected = np.r_[-1, scores.argmax(1)[1:]]
    scores[0, -1] = np.nan
    np.testing.assert_array_equal(jax.jit(kernels.first_largest)(scores), expected)


def test_under_shard_map_the_plain_forms_run():
    model, [x] = MODELS["images"][0], normal((17, 6, 6, 2))
    gradient = jax.grad(lambda params, x: model(params, x).sum())
    mesh = Mesh(jax.devices()[:1], ("rows",))
    sharded = jax.shard_map(
        gradient, mesh=mesh, in_specs=(PartitionSpec(), PartitionSpec("rows")), out_specs=PartitionSpec()
    )
    assert "jaxflux_product" not in str(jax.make_jaxpr(sharded)(model.init(0), x))
    found, expected = jax.jit(sharded)(model.init(0), x), gradient(model.init(0), x)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), found, expected)


def test_the_two_forms_differ():
    for tuned in True, False:
        with kernels.tuned_for_cpu(tuned):
            trace = jax.make_jaxpr(lambda p, x: MODELS["images"][0](p, x))(
                MODELS["images"][0].init(0), *normal((3, 6, 6, 2))
            )
        assert ("conv_general_dilated" in str(trace)) != tuned


@pytest.mark.parametrize("activation", [jf.relu, jf.sigmoid, jf.gelu, jnp.cos])
@pytest.mark.parametrize(("batch", "stride"), [(1, 2), (5, 2), (5, 3)])
def test_a_pool_goes_ahead_only_of_activations_that_keep_the_order(activation, batch, stride):
    model = jf.Chain(jf.Conv((3, 2), 2, 3, activation, pad=1), jf.MaxPool((3, 3), stride=stride))
    x, weight, bias = normal((batch, 14, 13, 2), (3, 2, 2, 3), (3,))
    assert_same_derivatives(lambda x, w, b: model(({"weight": w, "bias": b}, {}), x), x, weight / 3, bias)


@given(st.permutations(range(4)), st.sampled_from([1, 2, 9]))
def test_transposed(axes, last):
    [x], axes = normal((17, 11, 13, last)), tuple(axes)
    y, pull_back = jax.vjp(jax.jit(lambda x: hints.transposed(x, axes)), x)
    np.testing.assert_array_equal(y, x.transpose(axes))
    np.testing.assert_array_equal(*pull_back(y), x)


def test_a_model_and_its_gradient_can_be_serialised_by_jax():
    model, [x] = (
        jf.Chain(jf.Conv((5, 5), 1, 6, jf.relu), jf.flatten, jf.Dense(864, 40)),
        normal((16, 16, 16, 1)),
    )
    gradient, params = jax.jit(jax.grad(lambda params, x: model(params, x).sum())), model.init(0)
    exported = jax.export.deserialize(jax.export.export(gradient)(params, x).serialize())
    jax.tree.map(np.testing.assert_array_equal, exported.call(params, x), gradient(params, x))


@pytest.mark.parametrize(("inputs", "outputs", "pad"), [(64, 96, 1), (160, 96, 0)])
def test_wide_3x3_convolutions_take_winograd_s_form(monkeypatch, inputs, outputs, pad):
    calls, product = [], winograd.product
    monkeypatch.setattr(winograd, "product", lambda *args: calls.append(1) or product(*args))
    options = {"stride": (1, 1), "pad": ((pad, pad),) * 2, "dilation": (1, 1)}
    x, weight = normal((9, 18, 17, inputs), (3, 3, inputs, outputs))
    assert_same_derivatives(lambda x, weight: kernels.correlate(x, weight, None, **options), x, weight / 30)
    assert calls


def test_a_convolution_in_bfloat16_rounds_only_its_result():
    x, weight = (jnp.asarray(a, jnp.bfloat16) for a in normal((9, 12, 12, 24), (3, 3, 24, 2)))
    options = {"stride": (1, 1), "pad": ((1, 1),) * 2, "dilation": (1, 1)}
    correlate = lambda x, weight: kernels.correlate(x, weight, None, **options)
    exact = in_both_forms(correlate, jnp.float32(x), jnp.float32(weight))[1]
    np.testing.assert_allclose(jnp.float32(jax.jit(correlate)(x, weight)), exact, rtol=2**-8, atol=1e-4)


def test_an_array_too_large_for_int32_places_takes_the_plain_forms():
    model = jf.Chain(jf.Conv((3, 3), 1, 64, jf.relu, pad=1), jf.MaxPool((3, 3), stride=2))
    trace = str(jax.make_jaxpr(model)(model.init(0), jax.ShapeDtypeStruct((60_000, 28, 28, 1), "float32")))
    assert "conv_general_dilated" in trace and "gather" not in trace
