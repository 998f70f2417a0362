"""The real models' training loops as a GPU and a TPU would get them, lowered without either."""

import re

import jax
import optax
import pytest
from training_kit import X, Y, assert_close, plain_loop

import jaxflux as jf
from benchmarks.frameworks.ours import arguments
from benchmarks.real_models import REAL
from jaxflux.runtime import choosing, ordering, programs
from jaxflux.runtime.placement import Placement
from jaxflux.runtime.plan import Plan, planned


class Lowered(Exception):
    pass


def loop_for_accelerators(job, monkeypatch):
    """The loop's text for each platform, and the arrays of its state. A CPU stands in until it is lowered."""
    compile_or_load = programs.compile_or_load

    def lower(jitted, traced, args, placement):
        if "while" not in {equation.primitive.name for equation in traced.eqns}:
            return compile_or_load(jitted, traced, args, Placement("cpu"))
        traced = jitted.function.trace(*args)
        raise Lowered(
            {name: traced.lower(lowering_platforms=(name,)).as_text() for name in ("cuda", "tpu")}, args[1]
        )

    monkeypatch.setattr(programs, "compile_or_load", lower)
    monkeypatch.setattr(programs, "about_devices", repr)
    monkeypatch.setattr(programs, "_cache", type(programs._cache)())
    monkeypatch.setattr(choosing, "default_platform", lambda: "tpu")
    monkeypatch.setattr(Placement, "data_limit", 2**30)
    with pytest.raises(Lowered) as caught:
        jf.train(job.model, job.model.init(0), **arguments(job, *job.data()))
    return caught.value.args


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator runs these programs")
@pytest.mark.parametrize("name", REAL)
def test_a_real_model_has_xlas_own_operations_donates_its_state_and_never_calls_the_host(name, monkeypatch):
    texts, state = loop_for_accelerators(job := REAL[name], monkeypatch)
    convolutions = sum(isinstance(part.layer, jf.Conv) for part in job.parts)
    for text in texts.values():
        assert not re.findall(
            r"custom_call @(?!Sharding)[\w.$]+|stablehlo\.(?:send|recv|infeed|outfeed)", text
        )
        # Blocks of one shape share their text, which has the convolution and its two gradients.
        found = re.findall(r"stablehlo\.convolution.*", text)
        assert len(found) >= min(3, 2 * convolutions) and bool(found) == bool(convolutions)
        assert all("precision HIGHEST" in line for line in found)
        assert name != "resnet18" or text.count("optimization_barrier") > 7
        header = re.search(r"func.func public @main\((.*?)\) ->", text)[1]
        assert len(re.findall(r"tf\.aliasing_output|jax\.buffer_donor", header)) == len(state)


@pytest.mark.parametrize(
    "optimizer", [optax.adam(0.01), optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(1))]
)
def test_one_gradient_at_a_time_changes_no_result(optimizer, monkeypatch):
    monkeypatch.setattr(ordering, "_LARGE", 1)
    layers = (
        jf.Conv((2,), 1, 4, bias=False),
        jf.BatchNorm(4, jf.relu),
        jf.flatten,
        jf.Dense(8, 5, jf.tanh),
        jf.Dense(5, 2),
    )
    model, loader = jf.Chain(*layers), jf.DataLoader((X[..., None], Y), 16)
    with planned(Plan(tuned=False, one_gradient=True)):
        run = jf.train(model, model.init(0), jf.mse, loader, optimizer)
    assert_close(run.params, plain_loop(model, model.init(0), jf.mse, loader, optimizer)[0])
