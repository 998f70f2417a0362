"""Every layer, every activation, and the operations of users' own layers, in each target against JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from exported import SMALL_NETS, Case, needs_compiler, needs_julia, normal, run_julia
from jax import lax
from layer_examples import EXAMPLES
from scipy import special

import jaxflux as jf

pytestmark = pytest.mark.filterwarnings("ignore:the model has no step form")


@jax.custom_vjp
def tuned(x):
    unexportable = lambda x: jnp.sort(x[..., None])[..., 0] * 2
    return lax.platform_dependent(x, cpu=unexportable, default=lambda x: x + x)


tuned.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))


class Factorised(jf.Layer):
    """No target has a QR factorisation, but this one depends only on the parameters."""

    def setup(self, key, x):
        return {"weight": jnp.ones((x.shape[-1],) * 2)}

    def forward(self, params, x):
        noise = jax.random.normal(jax.random.key(0), (1, 1, x.shape[-1]))
        return x @ jnp.linalg.qr(params["weight"])[0] + noise


def activations(x):
    return [getattr(jf, name)(3 * x) for name in jf.activation_functions.__all__ if name != "logsumexp"]


def functions(x):
    names = """sin cos tan arcsin arccos arctan sinh cosh arcsinh arccosh arctanh log log1p log2 expm1 exp2
    sqrt cbrt floor ceil round sign isfinite isnan"""
    others = [lax.erf(x), lax.erfc(x), lax.round(x), lax.rsqrt(x), x**-2, x**5, x**1.5, 2**x, x % 0.7]
    return [getattr(jnp, name)(x) for name in names.split()] + others


def integers(x):
    n = (x * 5).astype(jnp.int32)
    flags = (x > 0) ^ (x < 1) | (n == 2) & ~(n != 2)
    extremes = [n.max(1), x.argmax(1), x.argmin(2), flags.any(1), flags.all(2), flags.sum(1)]
    return [n // 3, n % 3, lax.div(n, n[:, :1]), abs(n), jnp.sign(n), jax.nn.one_hot(n, 3), flags, *extremes]


def rearranging(x):
    return [
        *(x[:, ::-1, 1::2], x[:, [2, 0], [1, 3]], x.swapaxes(1, 2).reshape(len(x), -1), jnp.roll(x, 1, 2)),
        *(jnp.tile(x, (1, 2, 1)), jnp.repeat(x, 2, 2), jnp.stack(jnp.unstack(x, axis=1), 2), jnp.tril(x)),
        *(jnp.pad(x, ((0, 0), (1, 2), (0, 1)), mode) for mode in ("constant", "reflect", "edge")),
        lax.pad(x, 2.0, ((0, 0, 0), (-1, 1, 2), (1, -2, 1))),
        *(x.at[:, 1].set(x[:, 0]), x.at[:, :, 1].add(x[:, :, 0]), x.at[:, :, [0, 0, 2]].add(x[:, :, 1:])),
        jnp.concatenate([jnp.ones_like(x), x, x[:, :0]], 1),
    ]


def looking_up(x):
    best, curve = x.argmax(2), jnp.interp(x, jnp.arange(3.0) - 1, jnp.array([1.0, 5, 2]))
    window = jax.vmap(lambda x, i: lax.dynamic_slice(x, (i, 1), (2, 2)))(x, best[:, 0])
    return [jnp.take_along_axis(x, best[..., None], 2), jnp.arange(3.0)[best], window, curve]


def folding(x):
    pooled = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 2), (1, 1, 1), "SAME", (1, 1, 2), (1, 1, 3))
    running = [x.cumsum(1), jnp.cumprod(x, 2), lax.cummax(x, 2, reverse=True)]
    return [x.prod(1), x.var((1, 2)), x.min(2), jax.nn.logsumexp(x, 1), jf.softmax(x, 1), pooled, *running]


def products(x):
    kernel = normal(2, 3, 2)
    return [
        *(jnp.einsum("nij,nkj->nki", x, x), jnp.einsum("nij,oik->nkjo", x, kernel), (x * x).sum((1, 2))),
        *(x @ normal(4), jnp.einsum("ai,nij->naj", normal(2, 3), x), lax.conv(x, kernel, (2,), "SAME")),
    ]


def control(x):
    def step(state, entry):
        a, b, count = state
        return (b, jnp.tanh(a + entry + x[:, 0]), count + 1), (a * count, b)

    start = (x[:, 1], jnp.zeros_like(x[:, 1]), 0)
    (a, _, _), (ys, _) = lax.scan(step, start, x.swapaxes(0, 1), reverse=True)
    nested = lax.fori_loop(0, 2, lambda i, x: lax.fori_loop(0, 3, lambda j, x: jnp.sin(x) + i * j, x), x)
    chosen = lax.map(lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x), x)
    return [a, ys.swapaxes(0, 1), nested, chosen, jax.checkpoint(jnp.tanh)(x), tuned(x)]


def slope(x):
    return jax.grad(lambda x: jnp.sum(jnp.tanh(x @ normal(4, 2)) ** 2))(x)


def outputs_of(function):
    return lambda x: tuple(function(x))


OPERATIONS = (integers, rearranging, looking_up, folding, products, control)
SEQUENCES = normal(4, 3, 4)
PADDED = jf.Padded(SEQUENCES, np.array([3, 1, 0, 2], np.int32))
CASES = {
    **SMALL_NETS,
    **{name: Case(example.layer, example.x) for name, example in EXAMPLES.items()},
    **{f.__name__: Case(outputs_of(f), SEQUENCES[:, 0]) for f in (activations, functions)},
    **{f.__name__: Case(outputs_of(f), SEQUENCES) for f in OPERATIONS},
    "derivative": Case(slope, SEQUENCES),
    "parameters only": Case(Factorised(), SEQUENCES),
    "zeros before a pool": Case(
        jf.Chain(lambda x: jnp.pad(-abs(x), ((0, 0), (1, 1), (0, 0))), jf.MaxPool((2,))), SEQUENCES
    ),
    "bytes": Case(jf.Chain(lambda x: x / 255, jf.Dense(2, 1)), np.array([[0, 255], [200, 7]], np.uint8)),
    "unused input": Case(lambda x: jnp.ones_like(x[0]), (SEQUENCES, SEQUENCES > 0)),
    "padded": Case(jf.Chain(jf.LSTM(4, 3), jf.Parallel(jf.vcat, jf.last_step, jf.mean_over_time)), PADDED),
    "given state": Case(jf.GRU(4, 2, return_state=True), (SEQUENCES, normal(4, 2))),
}
NOT_FORMULAS = {"Embedding", "EmbeddingBag", "functions", "integers", "looking_up", "padded"}


@needs_compiler
@pytest.mark.parametrize("name", CASES)
def test_c_matches_jax(name, tmp_path):
    CASES[name].check(CASES[name].in_c(tmp_path))


@pytest.mark.parametrize("name", CASES)
def test_onnx_matches_jax_at_another_batch_size(name, tmp_path):
    CASES[name].check(CASES[name].in_onnx(tmp_path))


def test_onnx_is_as_accurate_as_jax_far_from_1(tmp_path):
    sizes = np.r_[np.geomspace(1e-30, 80, 300), np.linspace(0, 9, 300)]
    x = np.float32([*sizes, *-sizes])[:, None]
    found = Case(
        lambda x: (jnp.log1p(abs(x)), jnp.expm1(x), jf.sigmoid(x), jf.softplus(x), lax.erfc(x)), x
    ).in_onnx(tmp_path)
    x = np.float64(x)
    exact = np.log1p(abs(x)), np.expm1(x), special.expit(x), np.logaddexp(0, x), special.erfc(x)
    np.testing.assert_allclose(found, np.hstack(exact), rtol=1e-5, atol=1e-37)


def test_what_onnxruntime_lacks_in_float64_is_refused(tmp_path):
    model, x = jf.Conv((2,), 4, 1), np.float64(SEQUENCES)
    with jax.enable_x64(), pytest.raises(jf.export.ExportError, match="float64.*no Conv"):
        jf.export.to_onnx(model, jf.f64(model.init(0)), x, tmp_path / "net.onnx")


@needs_julia
def test_julia_matches_jax(tmp_path):
    results = run_julia({name: case.julia_job(tmp_path / name) for name, case in CASES.items()}, tmp_path)
    for name, got in results.items():
        print(name)
        CASES[name].check(got)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", [name for name in CASES if name not in NOT_FORMULAS])
def test_sympy_matches_jax(name):
    CASES[name].check(CASES[name].in_sympy(layered=name not in (*SMALL_NETS, "activations")))
