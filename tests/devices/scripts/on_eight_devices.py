"""Tests that need eight devices. test_devices.py runs them, in a process that has so many."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from device_kit import IMAGES, LABELS, MLP, NET, ROWS, assert_agree, job, on_one_device, share_of
from jax.sharding import AxisType, NamedSharding
from training_kit import assert_close, assert_identical, plain_loop

import jaxflux as jf
from jaxflux.training import dispatching

P = jax.P


@pytest.mark.parametrize("devices, shard_params", [(4, False), (8, True)])
def test_results_agree_with_one_device(devices, shard_params):
    run = job(devices=devices, shard_params=shard_params, patience=5)
    assert_agree(run, on_one_device(patience=5))
    weights = [tree[5]["weight"] for tree in (run.params, run.best_params)]
    weights += [a for a in jax.tree.leaves(run.opt_state) if a.shape == (96, 2)]
    assert [share_of(a) for a in weights] == [1 / 8 if shard_params else 1] * 3
    assert len(weights[0].devices()) == (8 if shard_params else 1)


@pytest.mark.parametrize("form", ["in order", "list", "stream", "one batch"])
def test_each_form_of_data_against_a_plain_loop(form):
    model = jf.Chain(jf.Dense(6, 8), jf.BatchNorm(8, jf.relu), jf.Dense(8, 2))
    loader = jf.DataLoader((ROWS, LABELS), 35 if form == "one batch" else 14)
    data = {"in order": loader, "list": list(loader), "stream": iter(loader), "one batch": loader.data}[form]
    run = jf.train(model, model.init(0), jf.logitcrossentropy, data, jf.Descent(0.1), devices=4)
    assert_close(
        run.params, plain_loop(model, model.init(0), jf.logitcrossentropy, loader, optax.sgd(0.1))[0]
    )


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_device_holds_only_its_share_of_the_data(shuffle):
    x, held = np.ones((4096, 6), "float32"), []
    look = lambda run: held.extend(
        share_of(a) for a in jax.live_arrays() if a.size >= x.size and a.dtype == x.dtype
    )
    data = jf.DataLoader((x, x[:, :2]), 64, shuffle=shuffle)
    jf.train(MLP, MLP.init(0), jf.mse, data, jf.Descent(), validation=data, devices=8, callbacks=look)
    assert held == [1 / 8] * 2


def test_microbatches_and_a_validation_on_the_host():
    options = {"model": MLP, "microbatch": 6, "metrics": (lambda a, b: np.median(np.asarray(a)),)}
    assert_agree(job(devices=4, **options), on_one_device(**options))


@pytest.mark.parametrize("kind, is_set", [(AxisType.Auto, False), (AxisType.Explicit, True)])
def test_the_users_shardings_are_kept(kind, is_set):
    mesh, expected = jax.make_mesh((2, 4), ("data", "model"), (kind,) * 2), on_one_device(model=MLP)
    specs = ({"weight": P(None, "model"), "bias": P("model")}, {"weight": P("model"), "bias": P()})
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    params, seen = jax.device_put(MLP.init(0), shardings), []
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        run = job(start=params, model=MLP, callbacks=lambda run: seen.append(run.params[0]["weight"].sum()))
        y = jf.predict(MLP, run, ROWS)
    assert_agree(run, expected)
    assert_close((y, seen[-1]), (MLP(expected.params, ROWS), expected.params[0]["weight"].sum()))
    for array, sharding in zip(jax.tree.leaves((run.params, run.opt_state)), 2 * jax.tree.leaves(shardings)):
        assert array.sharding.is_equivalent_to(sharding, array.ndim) and array.sharding.mesh == mesh
    assert_identical(params, MLP.init(0))


def test_sharded_data_says_where_to_train():
    rows = NamedSharding(jax.make_mesh((4,), ("rows",), devices=jax.devices()[4:]), P("rows"))
    data = ROWS[:32], LABELS[:32]
    fit = lambda data: jf.train(MLP, MLP.init(0), jf.logitcrossentropy, data, jf.Descent(), epochs=3)
    run = fit(jax.device_put(data, rows))
    assert run.params[0]["weight"].devices() == rows.device_set
    assert_agree(run, fit(data))


def test_a_checkpoint_goes_on_with_another_number_of_devices(tmp_path):
    job(model=MLP, epochs=None, steps=4, every=3, devices=8, shard_params=True, checkpoint=tmp_path / "run")
    loaded = jf.load(tmp_path / "run", devices=3)[1]
    assert share_of(loaded.params[0]["weight"]) == 1 / 3
    assert (
        share_of(jf.load(tmp_path / "run", devices=np.array(jax.devices()))[1].params[0]["weight"]) == 1 / 8
    )
    assert_agree(job(start=loaded, model=MLP, epochs=None, steps=5, every=3), job(model=MLP, every=3))


@pytest.mark.parametrize("rows", [10, 100])
def test_predict_with_inputs_and_parameters_on_different_devices(rows):
    x = np.resize(ROWS, (rows, 6)).astype("float32")
    params, moved = jax.device_put(MLP.init(0), jax.devices()[1]), jax.device_put(x, jax.devices()[2])
    for batch_size in None, 7:
        assert_close(jf.predict(MLP, params, moved, batch_size=batch_size), MLP(MLP.init(0), x))
    assert_close(
        jf.evaluate(MLP, params, (moved, x[:, :2]), [jf.mse])["mse"], jf.mse(MLP(params, x), x[:, :2])
    )
    assert jf.train(MLP, params, jf.mse, (moved, x[:, :2]), jf.Descent()).params[0]["bias"].device.id == 1


def test_predict_and_evaluate_spread():
    params, expected = NET.init(0), NET(NET.init(0), IMAGES)
    assert_close(jf.predict(NET, params, IMAGES, devices=8, batch_size=12), expected)
    found = jf.evaluate(NET, params, (IMAGES, LABELS), [jf.logitcrossentropy], devices=8)
    assert_close(found["logitcrossentropy"], jf.logitcrossentropy(expected, LABELS))


def test_each_device_has_its_own_members(monkeypatch):
    shares, keep = set(), dispatching.Dispatcher.shown
    note = lambda self: shares.add(self.at.state.params[0]["weight"].addressable_data(0).shape) or keep(self)
    data, options = jf.DataLoader((ROWS, LABELS), 16, shuffle=True), {"seeds": 6, "epochs": 3}
    many = lambda **more: jf.train_many(MLP, jf.logitcrossentropy, data, jf.Adam(0.1), **options, **more)
    expected = many()
    monkeypatch.setattr(dispatching.Dispatcher, "shown", note)
    for run, alone in zip(many(devices=4), expected, strict=True):
        assert_agree(run, alone)
    assert shares == {(2, 6, 48)}


def test_a_divergence_of_split_parameters_that_are_overwritten(monkeypatch):
    def diverge(**options):
        with pytest.raises(jf.DivergenceError) as caught:
            jf.minimize(lambda p, *_: (p**2).sum(), jnp.arange(16.0), jf.Descent(9.0), steps=99, **options)
        return caught.value.run

    expected = diverge()
    monkeypatch.setattr(dispatching, "_LARGE_BYTES", 0)
    run = diverge(shard_params=True)
    assert run.step == expected.step > 9 and share_of(run.params) == 1 / 8
    assert_identical(run.params, expected.params)


def test_parameters_that_cannot_be_split_are_named():
    with pytest.warns(UserWarning, match=r"5 devices divide no axis of arrays such as \(6, 48\)"):
        job(model=MLP, epochs=0, devices=5, shard_params=True)


def test_a_mesh_that_is_set_says_where_to_train_and_the_run_works_under_it():
    expected = on_one_device(model=MLP)
    params = jax.device_get(MLP.init(0))
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), devices=jax.devices()[:4])):
        run = job(start=params, model=MLP)
        assert len(run.params[0]["weight"].devices()) == 4
        outputs = MLP(run.params, ROWS), jf.predict(MLP, run, ROWS, devices=1)
        [member] = jf.train_many(MLP, jf.mse, (ROWS, ROWS[:, :2]), jf.Descent(), params=params)
    assert_close(outputs, (MLP(expected.params, ROWS),) * 2)
    assert_agree(member, jf.train(MLP, params, jf.mse, (ROWS, ROWS[:, :2]), jf.Descent()))


def test_split_parameters_stay_split_on_other_devices_and_random_keys_may_be_data():
    keys, start = jax.random.split(jax.random.key(0), 11), jnp.arange(8.0)
    objective = lambda p, keys, _: jnp.mean((p.sum() - jax.vmap(jax.random.normal)(keys)) ** 2)
    fit = lambda start, **more: jf.minimize(
        objective, start, jf.Descent(0.01), jf.DataLoader(keys, 5), **more
    )
    run = fit(fit(start, shard_params=True), devices=4)
    assert share_of(run.params) == 1 / 4
    assert_agree(run, fit(start, epochs=2))


def test_debug_nans_finds_the_operation_in_a_batch_that_the_devices_do_not_divide():
    with jax.debug_nans(True), pytest.raises(jf.DivergenceError, match="NaN came from sqrt"):
        jf.minimize(lambda p, x, _: jnp.sqrt(x * p).mean(), 1.0, jf.Descent(), ROWS, devices=4)


def test_batchnorm_of_a_large_constant_column_in_uneven_shares():
    x, layer = np.full((257, 2), 1.7e9, "float32"), jf.BatchNorm(2)
    run = jf.train(layer, layer.init(0), jf.mse, (x, np.ones_like(x)), jf.Descent(), devices=4)
    assert run.history["loss"].tolist() == [1]
