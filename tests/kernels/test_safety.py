"""Kernels stay inside their arrays, repeat to the bit, and give way to `lax` wherever they can't run."""

import dataclasses
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from both_forms import assert_same_derivatives, normal
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, PartitionSpec
from training_kit import assert_close, assert_identical

import jaxflux as jf
from jaxflux import kernels
from jaxflux.kernels.cpu import calls, engine, host
from jaxflux.kernels.cpu.axes import Slide
from jaxflux.kernels.cpu.calls import Kernel
from jaxflux.kernels.cpu.code import ZERO, OutOfBounds

MODEL = jf.Chain(
    jf.Conv((3, 3), 3, 24, jf.relu, pad=1),
    jf.MaxPool((2, 2)),
    jf.Conv((3, 3), 24, 24, pad=1),
    jf.BatchNorm(24, jf.tanh),
    jf.flatten,
    jf.Dense(1536, 5),
)
[IMAGES] = normal((16, 16, 16, 3))


def new_gradient():
    return jax.jit(jax.grad(lambda p, x: jnp.sin(MODEL.apply(p, x, training=True)[0]).mean()))


@pytest.fixture(scope="module")
def expected():
    with jf.plain():
        return new_gradient()(MODEL.init(0), IMAGES)


@pytest.mark.parametrize(
    "reach",
    [
        lambda code, x, y: code.load(x, 38, 3),
        lambda code, x, y: code.spread(x, -1),
        lambda code, x, y: code.store(ZERO, x, 0, 1),
        lambda code, x, y: code.clear(y, 41),
        lambda code, x, y: [code.load(code.moved(x, i, 4), 0, 1) for i in code.loop(11)],
        lambda code, x, y: [code.spread(code.moved(x, i, -1), 5) for i in code.loop(7, shared=True)],
        lambda code, x, y: [code.lookup([1, 2], i) for i in code.loop(3)],
        lambda code, x, y: code.store(ZERO, code.own(y), 20, 1),
    ],
)
def test_a_kernel_that_could_reach_outside_is_never_built(reach):
    @dataclasses.dataclass(frozen=True)
    class Careless(Kernel):
        def write(self, code):
            reach(code, *code.inputs, *code.outputs)

    with pytest.raises(OutOfBounds):
        Careless(host.find_host(), 2).call([jnp.zeros(40)], [(40,)])


@given(
    *[st.integers(1, 9)] * 3,
    st.integers(1, 3),
    st.sampled_from([-3, -2, -1, 1, 2]),
    st.integers(-9, 9),
    st.integers(1, 4),
    st.integers(1, 4),
)
def test_a_slide_visits_exactly_the_terms_of_its_formula(
    results, terms, length, per_result, per_term, offset, divisor, tile
):
    slide = Slide(results, terms, length, per_result, per_term, offset, divisor)
    places = {
        (r, t): (r * per_result + t * per_term + offset) / divisor
        for r in range(results)
        for t in range(terms)
    }
    expected = sorted((r, t, place) for (r, t), place in places.items() if place in range(length))
    by_table = [
        (r, first + i * slide.term_step, place + i * slide.place_step)
        for r, (count, first, place) in enumerate(zip(*slide.table))
        for i in range(count)
    ]
    by_tiles = [
        (
            s.first + (n * tile + r) * divisor,
            run.first + i * slide.term_step,
            place + i * slide.place_step + n * tile * per_result,
        )
        for s in slide.stretches(tile)
        for n in range(s.tiles)
        for run in s.runs
        for i in range(run.terms)
        for r, place in run.places.items()
    ]
    assert by_table == sorted(by_tiles) == expected


def test_results_repeat_to_the_bit_whichever_thread_takes_a_part(expected):
    with kernels.tuned_for_cpu(True, threads=5):
        gradient = new_gradient()
        first, *others = (gradient(MODEL.init(0), IMAGES) for _ in range(30))
        assert "jaxflux_" in gradient.lower(MODEL.init(0), IMAGES).as_text()
    assert_close(first, expected)
    assert_identical(others, [first] * len(others))


@pytest.mark.parametrize("trouble", ["no llvmlite", "another FFI"])
def test_without_kernels_lax_takes_over(monkeypatch, trouble, expected):
    if trouble == "no llvmlite":
        monkeypatch.setitem(sys.modules, "llvmlite", None)
    else:
        monkeypatch.setattr(host, "ffi_version", lambda: (1, 0))
    monkeypatch.setattr(kernels.choice, "find_host", host.find_host.__wrapped__)
    # A number of threads that no other test uses, so that no earlier trace is found again.
    with kernels.tuned_for_cpu(True, threads=99):
        assert "custom_call" not in new_gradient().lower(MODEL.init(0), IMAGES).as_text()
        assert_close(new_gradient()(MODEL.init(0), IMAGES), expected)


def test_one_trace_serves_every_platform_and_an_export_holds_no_kernel(expected):
    exported = jax.export.export(new_gradient(), platforms=["cpu", "cuda", "tpu"])(MODEL.init(0), IMAGES)
    assert "stablehlo.convolution" in exported.mlir_module() and "custom_call" not in exported.mlir_module()
    assert_close(jax.export.deserialize(exported.serialize()).call(MODEL.init(0), IMAGES), expected)


def test_attention_and_dropout_export_with_a_free_batch_size():
    attention = jf.MultiHeadAttention(32, nheads=2, causal=True, return_weights=False)
    model, [x] = jf.Chain(attention, jf.Dropout(0.5)), normal((5, 40, 32))
    function = jax.jit(lambda x: model.apply(model.init(0), x, training=True, key=jax.random.key(1))[0])
    exported = jax.export.export(function)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 40, 32"), "f"))
    assert_close(exported.call(x), function(x))


def test_shard_map_checkpoint_and_eager_gradients(expected):
    mesh, whole = Mesh(jax.devices()[:1], ("rows",)), PartitionSpec()
    sharded = jax.shard_map(
        new_gradient(), mesh=mesh, in_specs=(whole, PartitionSpec("rows")), out_specs=whole
    )
    assert_close(jax.jit(sharded)(MODEL.init(0), IMAGES), expected)
    loss = jax.checkpoint(lambda p: jnp.sin(MODEL.apply(p, IMAGES, training=True)[0]).mean())
    assert_close(jax.grad(loss)(MODEL.init(0)), expected)


def test_a_row_number_from_memory_can_t_reach_outside():
    array = np.arange(4 * 9000, dtype="f").reshape(4, -1)
    with kernels.tuned_for_cpu(True, threads=2):
        taken = jax.jit(kernels.take_rows)(array, np.int32([3, 4, -1, 2**31 - 1]))
    np.testing.assert_array_equal(taken, array[[3, 0, 0, 0]])


def test_a_mean_pool_has_a_transpose():
    transposed = jax.linear_transpose(lambda x: jf.MeanPool((2,))({}, x), jnp.zeros((1, 5, 1)))
    assert transposed(jnp.float32([[[2], [4]]]))[0].ravel().tolist() == [1, 1, 2, 2, 0]


@given(st.integers(0, 2**31 - 1), st.floats(0, 1, width=32), st.sampled_from([(), (1000,), (7, 1, 33)]))
def test_random_numbers_are_jax_s_own(seed, chance, shape):
    draw = lambda module: lambda key: module.bernoulli(module.fold_in(key, seed), np.float32(chance), shape)
    np.testing.assert_array_equal(
        jax.jit(draw(kernels))(jax.random.key(seed)), draw(jax.random)(jax.random.key(seed))
    )
    normal = jax.jit(kernels.normal, static_argnums=(1, 2))(jax.random.key(seed), shape, np.float32)
    np.testing.assert_allclose(normal, jax.random.normal(jax.random.key(seed), shape), rtol=1e-6)


@given(st.integers(0, 2**31 - 1), st.floats(1e-6, 100), st.sampled_from([(), (0, 3), (7, 1, 33), (70_001,)]))
def test_numbers_drawn_on_the_host_are_jax_s_own(seed, bound, shape):
    key = jax.random.key(seed)
    for ours, theirs in zip(kernels.split(key, 3), jax.random.split(key, 3), strict=True):
        assert ours == theirs and kernels.fold_in(ours, seed) == jax.random.fold_in(theirs, seed)
    expected = jax.random.uniform(key, shape, jnp.float32, -bound, bound)
    # JAX does the drawing for a key that was put on a device.
    for one in key, jax.device_put(key, jax.devices()[0]):
        np.testing.assert_array_equal(kernels.uniform(one, shape, bound, True), expected, strict=True)


@dataclasses.dataclass(frozen=True)
class Copy(Kernel):
    remark: str

    def write(self, code):
        code.lines.append(self.remark)
        code.copy(code.inputs[0], code.outputs[0], 5)


def copied(remark):
    return np.asarray(Copy(host.find_host(), 1, remark).call([jnp.arange(5.0)], [(5,)])[0])


def test_a_program_waits_for_a_kernel_that_is_still_compiling():
    engine._worker.submit(time.sleep, 0.5)
    assert copied("; late").tolist() == [0, 1, 2, 3, 4]


def test_a_kernel_that_doesn_t_compile_is_an_error(caplog):
    with pytest.raises(jax.errors.JaxRuntimeError, match="did not compile"):
        copied("no instruction")
    assert "no instruction" in caplog.text and copied("; sound").tolist() == [0, 1, 2, 3, 4]


def test_kernels_compile_after_the_main_thread_has_ended():
    script = """if True:
        import threading, numpy as np, jaxflux as jf
        model = jf.Dense(100, 100, init=jf.ones32)
        def later():
            threading.main_thread().join()
            print(model(model.init(0), np.ones((9, 100))).mean())
        threading.Thread(target=later).start()
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).strip() == "100.0"


def test_a_recurrent_layer_runs_under_shard_map():
    model, [x] = jf.LSTM(3, 20), normal((4, 9, 3))
    mesh, rows = Mesh(jax.devices()[:1], ("rows",)), PartitionSpec("rows")
    sharded = jax.shard_map(model, mesh=mesh, in_specs=(PartitionSpec(), rows), out_specs=rows)
    assert_close(jax.jit(sharded)(model.init(0), x), model(model.init(0), x))


@pytest.mark.parametrize(
    "layer", [jf.ConvTranspose((512,), 33, 1, stride=128), jf.Conv((301,), 33, 8, pad=150)]
)
def test_the_code_doesn_t_grow_with_a_stride_or_a_kernel(layer, monkeypatch):
    lengths = []
    count = lambda *args: lengths.append(args[1].count("\n")) or engine.registered(*args)
    monkeypatch.setattr(calls, "registered", count)
    assert_same_derivatives(layer, layer.init(0), *normal((1, 310, 33)))
    assert 0 < max(lengths) < 5000
