"""Every layer case that was computed with Flux.jl: outputs, gradients and running statistics."""

import re

import jax
import numpy as np
import pytest
from flux_cases import cases

import jaxflux as jf

CASES = cases("layers")
ON_IMAGES = re.compile(
    r"Conv|CrossCor|Pool|Upsample|PixelShuffle|flatten|(Batch|Instance|Group)Norm|\(4, ?3, tanh|4,3\)"
)
# Flux's constructors read in Python, in the order in which they are applied.
SPELLINGS = {
    r" =>|;": ",",
    r"f0": "",
    r"true": "True",
    r"false": "False",
    r":(\w+)": r"'\1'",
    r"(?<=[( ])\+": "add",
    r"\(-,": "(subtract,",
    r"dims=1": "axis=1",
}


def build(case):
    code = case["julia"]
    for julia, python in SPELLINGS.items():
        code = re.sub(julia, python, code)
    if "variance_eps" in case:
        code = re.sub(r"(, eps=[\d.]+)?\)$", f", eps={case['variance_eps']})", code)
    model = eval(code, dict(vars(jf)))
    return model if isinstance(model, jf.Layer) else jf.Chain(model)


def to_our_axes(case, tree):
    def convert(array):
        if array.dtype == np.int32:
            return array.T - 1
        is_image = ON_IMAGES.search(case["julia"]) and "MultiHead" not in case["julia"]
        return np.moveaxis(array, -1, 0) if is_image else array.T

    return jax.tree.map(convert, tree)


def as_input(case, arrays):
    """The case's `call`, as the one argument that a model takes."""
    if "(x2, x3)" in case["call"]:
        return arrays[0], tuple(arrays[1:])
    if "make_causal_mask" in case["call"]:
        return arrays[0], jf.make_causal_mask(arrays[0])
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def overlaid(state, gradients):
    """`state` with the gradients in place of its trainable arrays, and zeros in place of the others."""
    if isinstance(state, dict):
        return {name: overlaid(value, (gradients or {}).get(name)) for name, value in state.items()}
    if isinstance(state, list):
        return [overlaid(value, gradient) for value, gradient in zip(state, gradients or [None] * len(state))]
    if isinstance(state, np.ndarray):
        return np.zeros_like(state) if gradients is None else gradients
    return state


def assert_close(ours, theirs, tolerance=2e-5):
    ours, theirs = jax.tree.leaves(ours), jax.tree.leaves(theirs)
    assert [np.shape(array) for array in ours] == [np.shape(array) for array in theirs]
    for got, wanted in zip(ours, theirs):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance * max(1, np.abs(wanted).max()))


@pytest.mark.parametrize("name", CASES)
def test_matches_flux(name):
    case = CASES[name]
    model, inputs = build(case), to_our_axes(case, case["inputs"])
    wanted = to_our_axes(case, {key: case[key] for key in ("output", "cotangent", "input_grads")})
    if name.startswith("flatten"):
        in_our_order = lambda y: y.reshape(inputs[0].shape, order="F").reshape(len(y), -1)
        wanted |= {key: in_our_order(wanted[key]) for key in ("output", "cotangent")}
    if name == "maxpool1d_near_tie":
        # Flux gives the first window's gradient to 1.0, although 1.0001 is its maximum.
        wanted["input_grads"][0] = wanted["input_grads"][0][:, [1, 0, 2, 3]]
    load = lambda state: jf.interop.params_from_flux(model, state, as_input(case, inputs))
    varied = {index: x for index, x in enumerate(inputs) if wanted["input_grads"][index] is not None}

    def objective(params, varied):
        x = as_input(case, [varied.get(index, x) for index, x in enumerate(inputs)])
        y, params = model.apply(params, x, training=case.get("mode") == "train")
        pairs = zip(jax.tree.leaves(y), jax.tree.leaves(wanted["cotangent"]), strict=True)
        return sum((part * cotangent).sum() for part, cotangent in pairs), (y, params)

    gradients = jax.jit(jax.grad(objective, (0, 1), has_aux=True))
    (param_grads, input_grads), (y, params_after) = gradients(load(case["params"]), varied)
    assert_close(y, wanted["output"])
    assert_close(input_grads, wanted["input_grads"])
    assert_close(param_grads, load(overlaid(case["params"], case["param_grads"])))
    assert_close(params_after, load(case.get("params_after", case["params"])))


def test_no_case_is_left_out():
    assert len(CASES) == 151
