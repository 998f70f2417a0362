"""Files of format version 1 must load for good. Never write version_1.safetensors anew."""

from pathlib import Path

import jax
import numpy as np
import optax

import jaxflux as jf

FIXTURE = Path(__file__).with_name("version_1.safetensors")

# The file holds `train(MODEL.init(0, X), 3)`.
MODEL = jf.Chain(
    jf.Conv((3, 3), jf.auto, 2, pad=jf.SamePad(), bias=False, init=jf.kaiming_normal(gain=1.5)),
    jf.BatchNorm(2, jf.relu),
    jf.flatten,
    jf.Dropout(0.25),
    jf.Parallel(jf.add, wide=jf.Dense(18, 2), deep=jf.Chain(jf.Dense(18, 3, jf.tanh), jf.Dense(3, 2))),
    jf.softmax,
)
X = np.sin(np.arange(72, dtype=np.float32)).reshape(8, 3, 3, 1)
Y = np.arange(8) % 2
PREDICTIONS = [0.641371, 0.75726, 0.89574, 0.50364, 0.846071, 0.22975, 0.777896, 0.495794]
LOSSES = [0.959288, 1.187553, 0.527244]


def train(start, epochs):
    data = jf.DataLoader((X, Y), batch_size=4, shuffle=True)
    return jf.train(MODEL, start, jf.crossentropy, data, jf.Adam(0.01), epochs=epochs, seed=1)


def test_the_file_loads_and_predicts():
    model, run = jf.load(FIXTURE)
    assert model == MODEL
    assert (run.epoch, run.step) == (3, 6)
    np.testing.assert_allclose(run.history["loss"], LOSSES, atol=1e-6)
    np.testing.assert_allclose(model(run.params, X)[:, 0], PREDICTIONS, atol=1e-5)


def test_its_run_continues_and_a_save_on_the_way_changes_nothing(tmp_path):
    start = jf.load(FIXTURE)[1]
    jf.save(tmp_path / "run", MODEL, train(start, 2))
    resumed, straight = train(jf.load(tmp_path / "run")[1], 2), train(start, 4)
    jax.tree.map(np.testing.assert_array_equal, resumed, straight)
    # Adam has counted the file's steps too, so its state was taken over.
    assert optax.tree.get(resumed.opt_state, "count") == resumed.step == 14
