"""What only a GPU or a TPU can show. `make device-report` runs these."""

import dataclasses

import jax
import numpy as np
import pytest
from training_kit import assert_close, output_of, start_python

import jaxflux as jf
from benchmarks.frameworks.ours import arguments
from benchmarks.measuring import in_new_process
from benchmarks.memory import multiples
from benchmarks.real_models import REAL

pytestmark = pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs a GPU or a TPU")
alone_on_the_device = pytest.mark.skipif(jax.default_backend() == "tpu", reason="a TPU takes one process")


@pytest.mark.parametrize("name", REAL)
def test_a_real_model_trains_as_on_a_cpu(name):
    job = dataclasses.replace(REAL[name], rows=20, batch_size=8, optimizer="descent")
    train = lambda move: jf.train(job.model, move(job.model.init(0)), **arguments(job, *job.data()), seed=0)
    run, expected = train(lambda params: params), train(jf.cpu)
    assert jax.tree.leaves(run.params)[0].device.platform == jax.default_backend()
    assert_close((run.params, run.history), (expected.params, expected.history), 1e-3)


@alone_on_the_device
def test_adam_needs_at_most_four_and_a_half_times_the_parameters():
    assert in_new_process(multiples, jax.default_backend(), 2048, 32)["train, measured peak"] <= 4.5


def test_a_divergence_gives_the_last_finite_state_and_leaves_the_callers_arrays():
    start = jax.numpy.ones(1000)
    with pytest.raises(jf.DivergenceError) as caught:
        jf.minimize(lambda p, *_: (p**2).sum(), start, jf.Descent(2.5), steps=999, every=7, callbacks=id)
    # Each step multiplies by -4, and the loss of step 31 is the first above the largest float32.
    assert caught.value.run.step == 30 and np.all(np.asarray(start) == 1)
    np.testing.assert_allclose(caught.value.run.params, 4.0**30, rtol=1e-5)


@alone_on_the_device
def test_a_second_process_loads_the_programs_of_the_first(tmp_path):
    code = """
    with compilations() as found:
        run = jf.train(STATEFUL, STATEFUL.init(0), jf.mse, jf.DataLoader((X, Y), 16), jf.Adam(), epochs=3)
        print(jf.predict(STATEFUL, run, X).sum(), len(found))
    """
    environment = {
        "JAXFLUX_CACHE": str(tmp_path),
        "JAX_PLATFORMS": "",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    first, second = (output_of(start_python(code, **environment)).split() for _ in range(2))
    assert float(first[0]) == pytest.approx(float(second[0]), rel=1e-4) and int(second[1]) < int(first[1])
