"""Reads a reference case's Julia call, such as `mse(x1, x2; agg=sum)`, as a call of jaxflux's."""

import re

import jax
import jax.numpy as jnp
import numpy as np

import jaxflux as jf


def evaluate(julia, *inputs):
    """The call's result, for inputs with all of Julia's axes reversed."""
    code = re.sub(r"(?<=\d)f0\b|NNlib\.|\.(?=\()", "", julia).replace(";", ",")
    code = re.sub(r"glu\(x1, (\d)\)", r"glu(x1, dims=\1)", code)
    code = re.sub(r"dims=(\d|\(.*?\))", _axis, code)
    names = {"sum": jnp.sum, "true": True, "false": False} | {f"x{i + 1}": x for i, x in enumerate(inputs)}
    return eval(code, vars(jf) | names)


def _axis(match):
    return "axis=None" if match[1] == "0" else "axis=" + re.sub(r"\d", r"-\g<0>", match[1])


def output_and_gradients(case):
    """Our output and the gradient for each float input, with Julia's axes. Julia keeps axes of length 1."""
    inputs = [x.T - 1 if x.dtype == np.int32 else x.T for x in case["inputs"]]
    floats = [i for i, grad in enumerate(case["input_grads"]) if grad is not None]

    @jax.jit
    def run(chosen):
        def call(chosen):
            return evaluate(case["julia"], *(chosen.get(i, x) for i, x in enumerate(inputs)))

        output, pullback = jax.vjp(call, chosen)
        return output, pullback(case["cotangent"].T.reshape(output.shape).astype(output.dtype))[0]

    output, grads = jax.tree.map(lambda array: np.asarray(array).T, run({i: inputs[i] for i in floats}))
    assert output.shape == np.squeeze(case["output"]).shape
    return output.reshape(case["output"].shape), grads
