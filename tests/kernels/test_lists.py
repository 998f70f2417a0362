"""The kernels for whole lists of arrays, and for taking rows, against optax and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from both_forms import DRAWS, assert_same_derivatives, machines, normal, on_machine
from hypothesis import given, settings
from hypothesis import strategies as st
from training_kit import assert_close

import jaxflux as jf
from jaxflux import kernels
from jaxflux.kernels.cpu import lists

SHAPES = (130, 71), (130, 71), (), (5,), (1500,), (1500,), (3, 1001)
PARAMS = [array + i for i, array in enumerate(normal(*SHAPES))]


def loss(params, *_):
    # The gradient of each of the first two is the other, which the update overwrites.
    return jnp.sum(params[0] * params[1]) + sum(jnp.sin(array).sum() for array in params[2:])


def by_optax(optimizer, steps):
    params, state = PARAMS, optimizer.init(PARAMS)
    for _ in range(steps):
        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


@pytest.mark.parametrize(
    ("optimizer", "has_kernel"),
    [
        (jf.Descent(0.1), True),
        (jf.Nesterov(0.1), True),
        (jf.Adam(optax.linear_schedule(0.1, 0.01, 3)), True),
        (jf.AdamW(0.1, decay=0.1), True),
        (jf.RMSProp(0.1), True),
        (jf.AMSGrad(0.1), True),
        (jf.RAdam(0.1), False),
        (jf.OptimiserChain(jf.ClipNorm(1.0), jf.Adam(0.1)), False),
    ],
    ids=str,
)
def test_an_update_in_one_pass_is_optax_s(optimizer, has_kernel, monkeypatch):
    calls, write = [], lists.Update.write
    monkeypatch.setattr(lists.Update, "write", lambda *args: calls.append(write(*args)))
    run = jf.minimize(loss, PARAMS, optimizer, epochs=4)
    assert_close((run.params, run.opt_state), by_optax(optimizer, 4))
    assert bool(calls) == has_kernel


def test_a_plateau_scales_the_update():
    flat = lambda params, *_: 1 + (params - jax.lax.stop_gradient(params)).sum()
    run = jf.minimize(flat, np.zeros(9001), jf.Descent(1.0), epochs=4, plateau=jf.Plateau(0.5, 1))
    np.testing.assert_array_equal(run.params, np.full(9001, -(1 + 1 + 0.5 + 0.25)))


@settings(max_examples=DRAWS or 6)
@given(st.lists(st.sampled_from([1, 7, 2048, 2051]), max_size=6), machines, st.data())
def test_any_one_number_that_isn_t_finite_is_found(sizes, machine, data):
    arrays = [np.full(size, 3e38, "f") for size in (*sizes, 9001)]
    with on_machine(machine):
        check = jax.jit(lambda arrays: kernels.all_finite(*arrays))
        assert check(arrays)
        for array in arrays:
            for place in 0, -1, data.draw(st.integers(0, array.size - 1)):
                array[place] = data.draw(st.sampled_from([np.nan, np.inf, -np.inf]))
                assert not check(jax.tree.map(np.copy, arrays))
                array[place] = 0


@settings(max_examples=DRAWS or 6)
@given(st.sampled_from([(131,), (7, 9, 3), (5000,)]), st.sampled_from([65, 200]), machines)
def test_taking_rows(sample, count, machine):
    [array], rows = normal((50, *sample)), np.random.default_rng(0).integers(50, size=count, dtype=np.int32)
    with on_machine(machine):
        np.testing.assert_array_equal(jax.jit(lambda *a: kernels.take_rows(*a))(array, rows), array[rows])


def test_a_large_embedding():
    [table], rows = normal((1000, 13)), np.int32([[0, 999, 5], [5, 5, 17]])
    assert_same_derivatives(lambda t: kernels.look_up(t, rows), table, reference=lambda t: t[rows])
    outside = np.int32([-1, 1000, 2**31 - 1, -(2**31), 2**32 // 13 + 1])
    assert np.isnan(jax.jit(kernels.look_up)(table, outside)).all()
