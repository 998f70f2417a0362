"""Every entry point, under every plan, against a reference in plain JAX, on jobs drawn from a seed.

`JAXFLUX_DRAWS=300` draws more of them, and tries every plan on each.
"""

import contextlib
import functools
import os

import jax
import numpy as np
import pytest
from drawn_jobs import ROWS_TOGETHER, draw
from training_kit import assert_close

import jaxflux as jf
from jaxflux.runtime.plan import Plan, planned

DRAWS = int(os.environ.get("JAXFLUX_DRAWS", 12))
PLANS = {
    "plain": jf.plain,
    "chosen": contextlib.nullcontext,
    "sliced": lambda: planned(Plan(gradient_rows=3, inference_rows=4, members_in_turn=True, fills=True)),
    "everything": lambda: planned(
        Plan(tuned=True, packed=True, cores=3, gradient_rows=2, inference_rows=3, all_kernels=True)
    ),
}

pytestmark = pytest.mark.filterwarnings("ignore:microbatch= is not used")


@pytest.fixture
def job(seed):
    job = draw(seed)
    # The reference is written with NumPy's broadcasting.
    with jax.enable_x64(job.dtype == np.float64), jax.numpy_rank_promotion("allow"):
        yield job


def plans_for(seed):
    """Compiling is slow, so by default a job gets half of the plans, and the next of its kind the rest."""
    plans = list(PLANS.items())
    return plans if "JAXFLUX_DRAWS" in os.environ else plans[(seed + seed // 6) % 2 :: 2]


def exactly(function, *arguments):
    """On a GPU, the reference's products would have fewer digits than ours."""
    with jax.default_matmul_precision("highest"):
        return function(*arguments)


def check(job, actual, expected):
    assert_close(actual, expected, 1e-9 if job.dtype == np.float64 else 2e-4)


def check_run(job, run, expected):
    judged, params, history = expected
    check(job, (run.params, run.history), (params, history))
    check(job, run.ema_params, judged if "ema" in job.options else None)


def twice(job):
    return {name: 2 * count for name, count in job.length.items()}


@pytest.mark.parametrize("seed", range(DRAWS))
def test_train_predict_and_evaluate(job, seed):
    start, x = job.init(seed), job.whole[0]
    expected, unweighted = exactly(job.train, start, seed), job._replace(options={})
    for name, plan in plans_for(seed):
        print("the plan:", name)
        with plan():
            arguments = job.loss, job.batches, job.optimizer
            options = {"validation": job.whole, **job.length, **job.options}
            first = jf.train(job.model, start, *arguments, seed=seed, **options)
            run = jf.train(job.model, first, *arguments, **options)
            check_run(job, run, expected)
            assert run.history["loss"].dtype == job.dtype
            check(job, jf.predict(job.model, run, x), exactly(job.outputs, expected[0], x)[0])
            figure = jf.evaluate(job.model, run, jf.DataLoader(job.whole, 7), {"loss": job.loss})["loss"]
            check(job, figure, exactly(unweighted.judge, expected[0], job.whole)[0])


@pytest.mark.parametrize("seed", range(1000, 1000 + DRAWS // 3))
def test_train_many(job, seed):
    expected = [exactly(job.train, job.init(member), member) for member in (3, 4)]
    options = {"validation": job.whole, **twice(job), **job.options}
    options |= {"compute_dtype": job.dtype} if job.dtype == np.float64 else {}
    for name, plan in plans_for(seed):
        print("the plan:", name)
        with plan():
            runs = jf.train_many(job.model, job.loss, job.batches, job.optimizer, seeds=[3, 4], **options)
        for run, one in zip(runs, expected, strict=True):
            check_run(job, run, one)


@pytest.mark.parametrize("seed", range(2000, 2000 + DRAWS // 3))
def test_minimize(job, seed):
    is_sum = isinstance(job.loss, functools.partial)
    options = {name: value for name, value in job.options.items() if name not in ("class_weights", "record")}
    job = job._replace(options=options)

    def objective(params, batch, key):
        (x, y), (output, new) = batch[:2], job.model.apply(params, batch[0], training=True, key=key)
        weights = batch[2] if len(batch) > 2 else None
        if output.ndim > 2:
            weights = x.mask if weights is None else x.mask * weights[:, None]
        if weights is None:
            return jf.Step(job.loss(output, y), new)
        return jf.Step(job.loss(output, y, weights=weights), new, weight=None if is_sum else weights.sum())

    # A step's weight declares a mean over rows, which isn't true of a model that mixes them.
    if len(job.whole) > 2 and any(f in job.references for _, f in ROWS_TOGETHER):
        options.pop("microbatch", None)
    expected = exactly(job.train, job.init(seed), seed)
    options = {"validation": job.whole, **twice(job), **options}
    for number, (name, plan) in enumerate(plans_for(seed)):
        print("the plan:", name)
        with plan():
            if number % 2:
                run = jf.minimize_many(
                    objective, job.init, job.optimizer, job.batches, seeds=[0, seed], **options
                )[1]
            else:
                run = jf.minimize(objective, job.init(seed), job.optimizer, job.batches, seed=seed, **options)
        check_run(job, run, expected)
