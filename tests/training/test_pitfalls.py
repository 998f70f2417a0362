"""Faults that users of other libraries report, each with the right result."""

import _thread
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from training_kit import (
    CLASSES,
    CLASSIFIER,
    LINE,
    STATEFUL,
    X,
    Y,
    assert_close,
    assert_identical,
    assert_same_run,
    compilations,
    plain_loop,
    problem,
)

import jaxflux as jf
from jaxflux.runtime import placement, programs


def fit(data=(X, Y), loss=jf.mse, model=LINE, optimizer=None, **options):
    return jf.train(model, model.init(0), loss, data, optimizer or jf.Descent(), **options)


def test_silent_broadcasting():
    with pytest.raises(ValueError, match=r"\(40, 1\).*\(40,\)"):
        fit((X, X[:, 0]), model=jf.Dense(3, 1))


@pytest.mark.parametrize("loss", [jf.crossentropy, functools.partial(jf.crossentropy, agg=jnp.sum, eps=1e-3)])
@pytest.mark.parametrize(
    "model", [jf.Chain(jf.Dense(1, 3), jf.softmax), jf.Chain(jf.Chain(jf.Dense(1, 3, jf.softmax)))]
)
def test_overflow(model, loss):
    logits = np.array([-431.0, 279, 427], "float32")
    params = jax.tree.map(lambda a: logits if a.ndim == 1 else a, model.init(0))
    data = ([[0.0]], [[1, 0, 0]])
    run = jf.train(model, params, loss, data, jf.Descent(1.0), validation=data)
    assert run.history["loss"].tolist() == [858]
    assert run.history["val_loss"].tolist() == [856]
    assert (logits - jax.tree.leaves(run.params)[0]).tolist() == [-1, 0, 1]


def test_overflow_of_a_sigmoid():
    params = {"weight": np.zeros((1, 1), "f"), "bias": np.array([-500], "f")}
    run = jf.train(jf.Dense(1, 1, jf.sigmoid), params, jf.binarycrossentropy, ([[0]], [[1]]), jf.Descent(1.0))
    assert (run.history["loss"].item(), run.params["bias"].item()) == (500, -499)


@pytest.mark.parametrize(
    ("ending", "loss", "right"),
    [
        ([jf.softmax], jf.logitcrossentropy, "crossentropy"),
        ([lambda x: jax.nn.softmax(x)], jf.logitcrossentropy, "crossentropy"),
        ([], jf.crossentropy, "logitcrossentropy"),
        ([jf.logsoftmax], jf.crossentropy, "logitcrossentropy"),
        ([lambda x: 2 * x], jf.crossentropy, "logitcrossentropy"),
        ([jf.sigmoid], jf.logitbinarycrossentropy, "binarycrossentropy"),
        ([], jf.binarycrossentropy, "logitbinarycrossentropy"),
    ],
)
def test_softmax_twice_or_never(ending, loss, right):
    with pytest.raises(ValueError, match=rf"use jf\.{right},"):
        fit(loss=loss, model=jf.Chain(LINE, *ending))


def test_bad_labels():
    with pytest.raises(ValueError, match="row 2 has 4"):
        fit((X[:3], [0, 3, 4]), jf.logitcrossentropy, jf.Dense(3, 4))
    with pytest.raises(ValueError, match="validation set.*row 1 has -1"):
        fit((X, CLASSES), jf.logitcrossentropy, validation=(X[:2], [0, -1]))
    with pytest.raises((ValueError, IndexError), match="7"):
        fit(([0, 7], Y[:2]), model=jf.Chain(jf.Embedding(5, 3), LINE))


def test_bad_data():
    holed = X.copy()
    holed[17, 1] = np.nan
    for data in (holed, Y), jf.DataLoader((jnp.asarray(holed), Y), 8, shuffle=True), [(X, Y), (holed, Y)]:
        with pytest.raises(ValueError, match="inputs.*row 17 has NaN"):
            fit(data)
    with pytest.raises(ValueError, match="targets.*row 17 has NaN"):
        fit((X, holed[:, :2]))
    with pytest.raises(ValueError, match="100 and 99"):
        fit((np.ones((100, 3)), np.ones((99, 2))))
    for empty in (X[:0], Y[:0]), []:
        with pytest.raises(ValueError, match="empty"):
            fit(empty)
    with pytest.raises(ValueError, match="batch_size.* 0"):
        jf.DataLoader((X, Y), batch_size=0)


def test_wrong_size():
    with pytest.raises(jf.SizeError, match=r"Dense\(4, 1\) at model\[1\] expects 4 .* got 3"):
        fit((X[:, :2], Y[:, :1]), model=jf.Chain(jf.Dense(2, 3), jf.Dense(4, 1)))
    with pytest.raises(ValueError, match="transpose"):
        fit((X.T, Y.T))
    with pytest.raises(ValueError, match="transpose"):
        LINE(LINE.init(0), X.T)


def test_forgotten_parameters():
    with pytest.raises(TypeError, match=r"model\(params, x\)"):
        LINE(X)
    with pytest.raises(ValueError, match=r"model\.init\(seed, example\)"):
        jf.Chain(LINE, jf.Dense(jf.auto, 1)).init(0)
    with pytest.raises(TypeError, match=r"model\.init\(0, example\)"):
        jf.Dense(jf.auto, 1).init()


def test_modes():
    params = STATEFUL.init(0)
    before = jax.tree.map(np.array, params)
    slope = jax.grad(lambda x: STATEFUL(params, x).sum())
    first = slope(X)
    assert_identical((slope(X), params), (first, before))
    hidden = X @ np.asarray(params[0]["weight"]) > 0
    assert_close(first, (hidden * np.asarray(params[3]["weight"]).sum(1)) @ params[0]["weight"].T)


def test_a_batch_of_one():
    x, _, y = problem(65)
    run = fit(jf.DataLoader((x, y), 64), model=STATEFUL, epochs=3)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(run.params))
    assert run.params[1]["state"]["variance"].min() > 0.1


@pytest.mark.parametrize("optimizer", [optax.adamw(0.1, weight_decay=0.5), jf.AdamW(0.1, decay=0.5)])
def test_freezing_that_leaks(optimizer):
    params = STATEFUL.init(0)
    run = jf.train(STATEFUL, params, jf.mse, (X, Y), optimizer, epochs=3, frozen=[0, 1])
    assert_identical(run.params[:2], params[:2])
    assert not np.array_equal(run.params[3]["weight"], params[3]["weight"])


def test_decay_leaves_statistics_alone():
    model = jf.BatchNorm(3, momentum=1.0)
    run = fit((X + 5, X), model=model, optimizer=optax.adamw(0.1, weight_decay=0.5))
    assert_close(run.params["state"]["mean"], (X + 5).mean(0))


def test_dtypes():
    x, y = X > 0, Y > 0
    expected = fit((x.astype("float32"), y.astype("float32")))
    LINE(expected.params, x.astype("float32"))
    forms = [lambda a, t=dtype: a.astype(t) for dtype in (float, int, bool, "uint8")]
    with compilations() as compiled:
        for form in *forms, np.ndarray.tolist, lambda a: pd.DataFrame(a).astype({0: float}):
            assert_same_run(fit((form(x), form(y))), expected)
            assert LINE(expected.params, form(x)).dtype == np.float32
    assert compiled == []


def test_the_short_last_batch():
    x, _, y = problem(1000)
    loader = jf.DataLoader((x, y), 64, shuffle=True)
    run = fit(loader, optimizer=jf.Descent(0.0), validation=loader)
    whole = np.mean((x @ np.asarray(run.params["weight"]) - y) ** 2)
    assert run.step == 16
    assert_close((run.history["loss"][0], run.history["val_loss"][0]), (whole, whole), 1e-6)


PENALTY = 0.0


def test_a_stale_compiled_loss(monkeypatch):
    offset = np.zeros((1, 2), "float32")
    loss = lambda a, b: jf.mse(a + offset, b) + PENALTY
    first = fit(loss=loss).history["loss"][0]
    with compilations() as compiled:
        offset += 1
        shifted = fit(loss=loss, epochs=7).history["loss"][0]
    assert compiled == []
    assert_close(shifted, jf.mse(LINE(LINE.init(0), X) + 1, Y))
    offset -= 1
    monkeypatch.setitem(globals(), "PENALTY", 2.0)
    assert_close(fit(loss=loss).history["loss"][0], first + 2)


def test_a_stale_layer_or_jitted_closure():
    scale = [1.0]
    model = jf.Chain(LINE, lambda x: x * scale[0])
    params = model.init(0)
    for scale[0] in 1.0, 3.0:
        expected = scale[0] * LINE(params[0], X)
        assert_close(jf.predict(model, params, X), expected)
        assert_close(fit(model=model).history["loss"][0], jf.mse(expected, Y))
    for value in 1.0, 3.0:
        target = jnp.full((40, 2), value)
        run = fit(loss=jax.jit(lambda a, b, target=target: jf.mse(a, target)))
        assert_close(run.history["loss"][0], jf.mse(LINE(LINE.init(0), X), target))


def r_squared(prediction, y):
    return 1 - ((prediction - y) ** 2).sum() / ((y - y.mean()) ** 2).sum()


def numpy_f1(prediction, y):
    said, true = np.asarray(prediction).argmax(1) == 1, np.asarray(y)[:, 1] == 1
    return 2 * (said & true).sum() / (said.sum() + true.sum())


@pytest.mark.parametrize("metric", [r_squared, numpy_f1])
@pytest.mark.parametrize("form", [lambda loader: loader, list, iter])
def test_metrics_averaged_over_batches(form, metric):
    order = np.argsort(CLASSES)
    loader = jf.DataLoader((X[order], Y[order]), 16)
    run = fit(validation=form(loader), metrics={"figure": metric}, epochs=2)
    expected = metric(LINE(run.params, X), Y)
    assert_close(run.history["val_figure"][-1], expected)
    assert_close(jf.evaluate(LINE, run.params, form(loader), [metric])[metric.__name__], expected)


def test_data_baked_into_the_program(monkeypatch):
    sizes = []
    jit_program = placement.jit_program

    def measuring(run, traced, *args):
        sizes.append(len(str(traced)))
        return jit_program(run, traced, *args)

    def program_size(rows):
        data = np.ones((rows, 1), "float32")
        with pytest.raises(ZeroDivisionError), monkeypatch.context() as patch:
            patch.setattr(placement, "jit_program", measuring)
            fit(jf.DataLoader((data, data), 100), model=jf.Dense(1, 1), callbacks=[lambda run: 1 / 0])
        assert not any(program.captured for program in list(programs._cache.values())[-2:])
        return sizes[-1]

    assert program_size(10_000_000) < 1.1 * program_size(1000)
    fit(
        jf.DataLoader((X, Y), 16, shuffle=True),
        model=CLASSIFIER,
        optimizer=optax.adam(0.1),
        validation=(X, Y),
    )
    x, _, y = problem(seed=1)
    with compilations() as compiled:
        loader = jf.DataLoader((x, y), 16, shuffle=True)
        fit(loader, model=CLASSIFIER, optimizer=optax.adam(0.1), validation=(x, y), epochs=9, seed=4)
    assert compiled == []


def test_donated_buffers():
    params, kept = LINE.init(0), []
    jf.train(LINE, params, jf.mse, (X, Y), jf.Descent(), epochs=3, callbacks=[kept.append])
    assert_identical(params, LINE.init(0))
    assert_same_run(kept[0], fit())


def test_an_exhausted_iterator():
    with pytest.raises(ValueError, match="exhausted"):
        fit(((X, Y) for _ in range(2)), epochs=3)

    class Once:
        batches = iter([(X, Y)])

        def __iter__(self):
            return self.batches

    with pytest.raises(ValueError, match="no batches in epoch 2"):
        fit(Once(), epochs=3)
    assert fit((X, Y) for _ in range(2)).step == 2


def test_ctrl_c_keeps_the_progress(ctrl_c):
    x, _, y = problem(100_000)
    loader = jf.DataLoader((x, y), 1, shuffle=True)
    interrupt = jf.throttle(lambda run: threading.Timer(0.2, _thread.interrupt_main).start(), 1e9)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit(loader, optimizer=jf.Adam(), epochs=10_000, callbacks=[interrupt])
    run = caught.value.run
    assert 100_000 <= run.step < 10**8
    resumed = jf.train(LINE, run, jf.mse, loader, jf.Adam(), epochs=1)
    assert_same_run(resumed, fit(loader, optimizer=jf.Adam(), epochs=run.epoch + 1))


def test_divergence():
    loader = jf.DataLoader((X, Y), 16)
    with pytest.raises(jf.DivergenceError) as caught:
        fit(loader, optimizer=jf.Descent(1e6), epochs=1000)
    losses = plain_loop(LINE, LINE.init(0), jf.mse, [*loader] * 3, optax.sgd(1e6))[1]
    good = int(np.isfinite(losses).argmin())
    assert f"step {good + 1}" in str(caught.value) and caught.value.run.step == good > 0
    expected = plain_loop(LINE, LINE.init(0), jf.mse, ([*loader] * 3)[:good], optax.sgd(1e6))[0]
    assert_close(caught.value.run.params, expected, 1e-3)


def test_divergence_of_a_gradient_alone():
    with pytest.raises(jf.DivergenceError, match="step 4") as caught:
        jf.minimize(lambda p, *_: jnp.linalg.norm(p), jnp.array([3.0, 0.0]), jf.Descent(1.0), epochs=99)
    assert caught.value.run.params.tolist() == [0, 0]
    assert caught.value.run.history["loss"].tolist() == [3, 2, 1]


def test_line_search_optimisers():
    run = fit(optimizer=optax.lbfgs(), epochs=15)
    solution = np.linalg.lstsq(np.c_[X, np.ones(40)], Y, rcond=None)[0]
    assert_close(run.params, {"weight": solution[:3], "bias": solution[3]}, 1e-3)


def test_derivatives_in_the_loss():
    model = jf.Chain(jf.Dense(1, 8, jf.tanh), jf.Dense(8, 1))
    t = jnp.linspace(0, 1, 20)[:, None]

    def objective(params, batch, key):
        f, slope = jax.jvp(lambda t: model(params, t), (t,), (jnp.ones_like(t),))
        return jf.mse(slope, f) + (f[-1, 0] - np.e) ** 2

    run = jf.minimize(objective, model.init(0), jf.Adam(0.01), epochs=4000)
    assert_close(model(run.params, t), np.exp(t), 0.01)
