"""The ready-made augmentations, and what training does with a batch that one has changed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from training_kit import LINE, X, Y, assert_close

import jaxflux as jf

KEY = jax.random.key(0)


def numbered(*shape):
    return np.arange(1, 1 + np.prod(shape), dtype="float32").reshape(shape)


@settings(max_examples=6)
@given(st.integers(2, 4), st.integers(2, 4), st.integers(0, 2), st.sampled_from(["constant", "wrap", "edge"]))
def test_a_crop_is_any_window_of_the_padded_image_and_its_mask_moves_with_it(height, width, pad, mode):
    images = np.repeat(numbered(1, height, width, 2), 2000, 0)
    batch = images, images[..., 0].astype("int32"), np.arange(2000.0)
    x, mask, weights = jax.jit(jf.augment.crop((height - 1, width), pad=pad, mode=mode))(batch, KEY)
    padded = np.pad(images[0], [(pad, pad), (pad, pad), (0, 0)], mode)
    windows = np.lib.stride_tricks.sliding_window_view(padded, x.shape[1:]).reshape(-1, *x.shape[1:])
    assert np.array_equal(np.unique(x, axis=0), np.unique(windows, axis=0))
    assert np.array_equal(mask, x[..., 0]) and np.array_equal(weights, batch[2])


def test_flips_are_drawn_for_each_image_and_direction():
    images = np.repeat(numbered(1, 2, 3, 1), 4000, 0)
    x, y = jf.augment.flip(vertical=True)((images, images), KEY)
    for expected in images, images[:, ::-1], images[:, :, ::-1], images[:, ::-1, ::-1]:
        assert abs(np.all(x == expected, (1, 2, 3)).mean() - 0.25) < 0.03
    assert np.array_equal(x, y)
    assert np.array_equal(jf.augment.flip(targets=False)((images, images), KEY)[1], images)


def test_mixup_blends_inputs_and_labels_alike_in_shares_from_the_beta_distribution():
    labels = np.arange(1000)
    x, y = map(np.asarray, jf.augment.mixup(0.5, classes=1000)((np.eye(1000, dtype="float32"), labels), KEY))
    assert_close(x, y)
    assert_close(y.sum(1), np.ones(1000))
    assert (np.count_nonzero(y, 1) <= 2).all() and abs(np.diag(y).var() - 1 / 8) < 0.01


def test_mixup_lets_each_target_count_by_its_weight():
    y, weights = np.array([[1], [np.nan], [3], [5]], "float32"), np.array([1, 0, 2, 0.5], "float32")
    shares, mixed, new = jf.augment.mixup(2)((np.eye(4, dtype="float32"), y, weights), KEY)
    assert_close((new, new * mixed[:, 0]), (shares @ weights, shares @ (weights * np.nan_to_num(y[:, 0]))))


@pytest.mark.parametrize(
    "make, batch, words",
    [
        (jf.augment.flip, (X, Y), "takes images"),
        (jf.augment.flip, (np.ones((2, 4, 4, 1)), np.ones((2, 8, 8, 1))), "can't tell how targets"),
        (lambda: jf.augment.crop(5), np.ones((2, 4, 4, 1)), "can't cut"),
        (jf.augment.crop, None, "would change nothing"),
        (jf.augment.mixup, (X, np.arange(40)), "needs their number"),
        (jf.augment.mixup, (np.ones((40, 2), int), Y), "must be floats"),
        (lambda: jf.augment.noise(1), {"x": X, "y": Y}, "which entries of a dict"),
        (lambda: jf.augment.noise(-1), None, "positive number"),
    ],
)
def test_what_cant_be_augmented_is_refused(make, batch, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()(batch, KEY)


def test_each_step_and_each_function_draws_anew_and_validation_is_left_alone():
    first = lambda batch, key: (jax.random.normal(key), batch[1])
    second = lambda batch, key: (batch[0], jax.random.normal(key))
    objective = lambda p, batch, key: jf.Step(
        p, metrics={"draws": jnp.stack([*batch, jax.random.normal(key)])}
    )
    zeros = np.zeros(()), np.zeros(())
    history = jf.minimize(
        objective, 0.0, jf.Descent(), zeros, steps=50, augment=[first, second], validation=zeros
    ).history
    assert len(np.unique(history["draws"])) == 150 and not history["val_draws"][:, :2].any()


def test_the_model_is_judged_by_the_augmented_shapes():
    """The stored images are too large for the model, and the stored labels are indices."""
    images, labels = np.random.default_rng(0).normal(size=(24, 6, 6, 1)), np.arange(24) % 3
    model = jf.Chain(jf.flatten, jf.Dense(jf.auto, 3))
    shrink = lambda batch, key: (batch[0][:, :4, :4], jax.nn.one_hot(batch[1], 3))
    options = {
        "validation": (images[:, :4, :4], labels),
        "class_weights": [1, 1.2, 1.1],
        "record": [jf.accuracy],
    }
    loss = lambda a, b, weights: jf.logitcrossentropy(a, b, weights=weights)
    runs = [
        jf.train_many(
            model, loss, jf.DataLoader((x, labels), 10), jf.Descent(), augment=f, epochs=2, **options
        )[0]
        for x, f in [(images, shrink), (images[:, :4, :4], None)]
    ]
    assert_close((runs[0].params, runs[0].history), (runs[1].params, runs[1].history))


def test_an_augmentation_that_isnt_jax_or_gives_no_batch_is_refused():
    for augment, words in [
        (lambda batch, key: (np.flip(np.asarray(batch[0])), batch[1]), "write it in jax.numpy"),
        (lambda batch, key: batch[0], r"must give a batch \(x, y\)"),
        (lambda batch, key: (batch[0] + np.random.normal(size=batch[0].shape), batch[1]), "NumPy's random"),
        (jf.augment.flip, r"as in augment=jf.augment.flip\(\)"),
        (lambda batch, key: None, "gave None"),
    ]:
        with pytest.raises(TypeError, match=words):
            jf.train(LINE, LINE.init(0), jf.mse, (X, Y), jf.Descent(), augment=augment)
