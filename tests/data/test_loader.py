import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxflux as jf


@given(st.integers(1, 50), st.integers(1, 60), st.booleans())
def test_each_row_comes_once_with_its_partner(rows, batch_size, shuffle):
    x = np.arange(rows)
    loader = jf.DataLoader({"x": x, "y": jnp.asarray(-x)}, batch_size, shuffle=shuffle)
    batches = list(loader)
    assert [len(batch["x"]) for batch in batches] == [
        len(x[i : i + batch_size]) for i in range(0, rows, batch_size)
    ]
    assert len(batches) == len(loader)
    seen = np.concatenate([batch["x"] for batch in batches])
    assert (sorted(seen) if shuffle else list(seen)) == list(x)
    assert np.array_equal(np.concatenate([batch["y"] for batch in batches]), -seen)


def test_each_pass_and_seed_has_its_own_order():
    passes = lambda loader: [tuple(next(iter(loader))) for _ in range(3)]
    make = lambda seed: jf.DataLoader(np.arange(30), 30, shuffle=True, seed=seed)
    assert passes(make(0)) == passes(make(0))
    assert len({*passes(make(0)), *passes(make(1))}) == 6


def test_dropping_the_short_batch():
    assert [batch.tolist() for batch in jf.DataLoader([1, 2, 3, 4, 5], 2, partial=False)] == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match="no batch"):
        jf.DataLoader([1, 2], 3, partial=False)
