"""Targets, weights and dtypes, which all losses treat alike."""

import functools
import inspect
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax, softmax

import jaxflux as jf
from jaxflux.losses import traits

LOSSES = {name: traits.declared(getattr(jf, name)) for name in jf.losses.__all__}
SAMPLE_MEANS = {loss.function for loss in LOSSES.values() if loss.is_mean}
CLASS_LOSSES = {loss.function for loss in LOSSES.values() if loss.labels is traits.CLASSES}


def by_name(losses):
    return pytest.mark.parametrize("loss", sorted(losses, key=lambda loss: loss.__name__))


RANDOM = np.random.default_rng(0)
P = softmax(RANDOM.normal(size=(4, 2, 3)), axis=-1).astype(np.float32)
CLASSES = RANDOM.integers(0, 3, (4, 2))
Y = np.eye(3, dtype=np.float32)[CLASSES]
MASK = np.array([[1, 1], [1, 0], [0, 0], [1, 0]], bool)
close = functools.partial(np.testing.assert_allclose, rtol=2e-5, atol=1e-6, equal_nan=False)


@by_name(SAMPLE_MEANS - {jf.ctc_loss} | {jf.dice_coeff_loss, jf.tversky_loss})
def test_a_weight_counts_as_repeats_and_padding_counts_for_nothing(loss):
    counts = np.array([2, 0, 1, 3])
    targets = 2 * Y - 1 if traits.declared(loss).labels is traits.SIGNS else Y
    padded = [np.where(MASK[..., None], array, np.nan) for array in (P, targets)]

    @jax.jit
    def results(p, y):
        masked = jax.value_and_grad(loss)(*padded, weights=MASK)
        plain = jax.value_and_grad(loss)(p[MASK], y[MASK])
        repeated = loss(p.repeat(counts, 0), y.repeat(counts, 0))
        return masked, plain, loss(p, y, weights=counts), repeated, loss(p, y, weights=np.zeros(4))

    (value, grad), (plain_value, plain_grad), weighted, repeated, nothing = jax.device_get(
        results(P, targets)
    )
    close(value, plain_value)
    close(grad[MASK], plain_grad)
    assert (grad[~MASK] == 0).all()
    close(weighted, repeated)
    assert nothing == 0


@by_name(CLASS_LOSSES)
def test_integer_classes_equal_one_hot_rows(loss):
    @jax.jit
    def results(p, classes):
        both = jax.value_and_grad(loss)
        padded = both(p, jnp.where(MASK, classes, -1), weights=MASK), both(p, Y, weights=MASK)
        return padded, loss(p.swapaxes(1, 2), classes, axis=1), loss(p, Y)

    (ours, one_hot), other_axis, plain = results(P, CLASSES)
    jax.tree.map(close, ours, one_hot)
    close(other_axis, plain)
    assert "gather" not in str(jax.make_jaxpr(jax.grad(loss))(P, CLASSES))


@settings(max_examples=6)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_logitcrossentropy_for_any_shape_axis_and_weights(shape, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    shape[axis] += 1
    random = np.random.default_rng(0)
    logits = random.normal(size=shape)
    classes = random.integers(0, shape[axis], np.delete(shape, axis))
    weights = random.random(classes.shape[: data.draw(st.integers(0, classes.ndim))])
    terms = -np.take_along_axis(log_softmax(logits, axis), np.expand_dims(classes, axis), axis).squeeze(axis)
    full = np.broadcast_to(np.transpose(weights), terms.T.shape).T
    loss = jax.jit(functools.partial(jf.logitcrossentropy, axis=axis))
    close(loss(logits, classes, weights=weights), np.average(terms, weights=full))


def test_another_agg_gets_the_weighted_terms():
    weights = np.array([0.5, 0, 1, 2])
    expected = weights[:, None, None] * (P - Y) ** 2
    close(jf.mse(P, Y, weights=weights, agg=jf.identity), expected)
    close(jf.mse(P, Y, weights=weights, agg=sum), expected.sum())


@pytest.mark.parametrize("bad", [3, -1, 1.5, 2**32 + 1])
def test_a_class_out_of_range_is_named(bad):
    with pytest.raises(ValueError, match=f"3 classes.*class {bad} at index 1"):
        jf.logitcrossentropy(P[0], [0, bad])


@pytest.mark.parametrize("bad", [3, -1, 1.5])
def test_a_traced_class_out_of_range_gives_nan(bad):
    terms = jax.jit(functools.partial(jf.logitcrossentropy, agg=jf.identity))(P[0], np.array([0, bad]))
    assert np.isnan(terms).tolist() == [False, True]


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float64])
def test_targets_of_any_dtype(dtype):
    classes = np.array([1, 0], dtype)
    close(jax.jit(jf.logitcrossentropy)(np.zeros((2, 300)), classes), np.log(300))
    close(jf.mse([0.5, 2], classes), 2.125)


@by_name(SAMPLE_MEANS - {jf.ctc_loss})
def test_computes_in_the_wider_of_float32_and_the_prediction(loss):
    with jax.enable_x64():
        for given_dtype, dtype in [(jnp.bfloat16, "float32"), ("float32", "float32"), ("float64", "float64")]:
            assert jax.eval_shape(loss, P.astype(given_dtype), Y.astype(np.float64)).dtype == dtype


def test_extreme_values():
    assert jf.mse(np.float16([300]), [0]) == 90000
    assert jf.mse(np.array([3 + 4j]), [0]) == 25
    value, grad = jax.jit(jax.value_and_grad(jf.logitcrossentropy))(
        np.float32([[-431, 279, 427]]), np.array([0])
    )
    assert (value, grad.tolist()) == (858, [[-1, 0, 1]])
    close(jf.logitcrossentropy([[0, -np.inf, 0]], [0]), np.log(2))


@pytest.mark.parametrize("gamma", [0.5, 2])
def test_focal_losses_stay_finite_on_certain_predictions(gamma):
    p, y = np.float32([[1, 0], [1, 0], [1 - 2**-23, 2**-23]]), np.float32([[1, 0], [0, 1], [1, 0]])
    for loss in (jf.focal_loss, jf.binary_focal_loss):
        value, grad = jax.jit(jax.value_and_grad(functools.partial(loss, gamma=gamma)))(p, y)
        close(value, -np.log(2**-23) / 3)
        assert np.isfinite(grad).all()


def test_ctc_loss_of_a_padded_batch_sums_over_every_path():
    logits = np.random.default_rng(1).normal(size=(5, 4, 3))
    targets, lengths = np.array([[0, 1], [1, 1], [0, -1], [-1, -1], [1, 1]]), np.array([4, 3, 2, 4, 2])

    def chance(probabilities, target):
        return sum(
            probabilities[range(len(path)), path].prod()
            for path in itertools.product(range(3), repeat=len(probabilities))
            if [label for label, _ in itertools.groupby(path) if label != 2] == list(target[target >= 0])
        )

    expected = [chance(softmax(x[:length], axis=-1), y) for x, y, length in zip(logits, targets, lengths)]
    losses = jax.jit(functools.partial(jf.ctc_loss, agg=jf.identity))(logits, targets, lengths=lengths)
    close(np.exp(-losses), expected)
    assert losses[-1] == np.inf


@pytest.mark.parametrize(
    ("plain", "logit"),
    [(jf.crossentropy, jf.logitcrossentropy), (jf.binarycrossentropy, jf.logitbinarycrossentropy)],
)
def test_a_logit_form_can_stand_in_for_its_plain_form(plain, logit):
    assert list(inspect.signature(plain).parameters) == [*inspect.signature(logit).parameters, "eps"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jf.mse(np.ones((3, 1)), np.ones(3)), r"\(3, 1\).*\(3,\).*target\[:, None\]"),
        (lambda: jf.mae(np.ones((3, 2)), np.ones((2, 3))), "transpose"),
        (lambda: jf.crossentropy(P, CLASSES[..., None]), r"target.reshape\(4, 2\)"),
        (lambda: jf.crossentropy(P, CLASSES[:3]), r"integer classes of shape \(4, 2\)"),
        (lambda: jf.logitcrossentropy([[2], [3]], [[0], [1]]), "one class.*logitbinarycrossentropy"),
        (lambda: jf.crossentropy([[2, -1]], [0]), "has -1 .*logitcrossentropy"),
        (lambda: jf.binarycrossentropy([2.5], [0]), "has 2.5 .*logitbinarycrossentropy"),
        (lambda: jf.logitbinarycrossentropy([0, 0], [1, -1]), "has -1 at index 1"),
        (lambda: jf.mse(P, Y, weights=np.ones(3)), r"\(3,\).*\(4, 2, 3\)"),
        (lambda: jf.crossentropy(P, Y, weights=Y), r"\(4, 2, 3\).*\(4, 2\)"),
        (lambda: jf.mse(P, Y, weights=[1, 1, -1, 1]), "-1 at index 2"),
        (lambda: jf.mse([1], ["a"]), "onehotbatch"),
        (lambda: jf.huber_loss(P, Y, delta=0), "delta"),
        (lambda: jf.siamese_contrastive_loss(P, Y, margin=-1), "margin"),
        (lambda: jf.label_smoothing(Y, 1.5), "alpha"),
        (lambda: jf.label_smoothing([0, 2], 0.1), "onehotbatch"),
        (lambda: jf.ctc_loss(P[0], [2]), "blank.*has 2"),
        (lambda: jf.ctc_loss(P[0], [-1, 0]), "has 0 at index 1"),
        (lambda: jf.ctc_loss(P, [0]), r"\(4, 2, 3\) and \(1,\)"),
        (lambda: jf.ctc_loss(P[0], [0], lengths=3), "2 frames"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    ("loss", "p", "y", "value", "slope"),
    [
        (jf.poisson_loss, [0, 1], [0, 2], 0.5, [0.5, -0.5]),
        (jf.logitcrossentropy, [0, -np.inf, 0], [1, 0, 0], np.log(2), [-0.5, 0, 0.5]),
        (
            jf.logitbinarycrossentropy,
            [np.inf, -np.inf, 0, -40],
            [1, 0, 1, 0],
            np.log(2) / 4,
            [0, 0, -1 / 8, 0],
        ),
        (functools.partial(jf.crossentropy, eps=0), [0, 1], [0, 1], 0, [0, -1]),
        (functools.partial(jf.huber_loss, delta=np.inf), [3], [0], 4.5, [3]),
        (jf.ctc_loss, [[-1e6, 0]], [0], 1e6, [[-1, 1]]),
        (jf.ctc_loss, [[0, -np.inf, 0]], [0], np.log(2), [[-0.5, 0, 0.5]]),
    ],
)
def test_value_and_slope_are_finite_wherever_their_limit_is(loss, p, y, value, slope):
    jax.tree.map(close, jax.value_and_grad(loss)(np.float32(p), np.array(y)), (value, np.array(slope)))


@pytest.mark.parametrize("y", [[[0], [1]], [0, 1, 1, 0]])
def test_binary_targets_are_smoothed_only_when_named_as_such(y):
    with pytest.raises(ValueError, match="axis=None"):
        jf.label_smoothing(y, 0.2)
    close(jf.label_smoothing(y, 0.2, axis=None).ravel()[:2], [0.1, 0.9])
