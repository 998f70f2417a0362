"""Settings shared by the tests and the docstring examples."""

import os
import signal
from pathlib import Path

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxflux as jf

os.environ.setdefault("MPLBACKEND", "Agg")
# No test may depend on what an earlier one has compiled, or fill the user's cache. Its own tests turn it on.
os.environ.setdefault("JAXFLUX_CACHE", "off")
jax.config.update("jax_numpy_rank_promotion", "raise")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=15, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _names_in_examples(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, optax=optax, jf=jf)


@pytest.fixture(autouse=True)
def _same_draws_in_any_order(request):
    """A test leaves its module's random generators as it found them."""
    values = vars(request.module).values() if isinstance(request.node, pytest.Function) else ()
    states = [(one, one.bit_generator.state) for one in values if isinstance(one, np.random.Generator)]
    yield
    for generator, state in states:
        generator.bit_generator.state = state


@pytest.fixture(scope="session")
def real_data():
    """`real_data("mnist")` gives that folder under $JAXFLUX_DATA, or skips the test."""

    def folder(name):
        root = os.environ.get("JAXFLUX_DATA")
        if not root or not (Path(root) / name).is_dir():
            pytest.skip(f"needs the real data: set JAXFLUX_DATA to a folder that holds {name}/")
        return Path(root).resolve() / name

    return folder


@pytest.fixture
def ctrl_c():
    # A shell's background job starts with the signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, previous)
