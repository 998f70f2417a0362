"""Matching a model's last activation with its loss."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import losses
from ..activation_functions import identity, sigmoid, softmax
from ..descriptions import by_value
from ..layers import Layer

# An activation, the loss on its output, and the same loss on its input.
_PAIRS = (
    (softmax, losses.crossentropy, losses.logitcrossentropy),
    (sigmoid, losses.binarycrossentropy, losses.logitbinarycrossentropy),
)


def unwrap(function: Any) -> tuple[Any, dict[str, Any]]:
    """A function, hashable, and the keywords that a `partial` gave it."""
    if isinstance(function, functools.partial) and not function.args:
        return by_value(function.func), function.keywords
    return by_value(function), {}


def train_on_logits(model: Layer, loss: Any, sample_output: Callable[[], Any]) -> tuple[Layer, Any, Any]:
    """The model, loss and left-off activation to train with, which can't overflow. Refuses a mismatch.

    `sample_output` is asked for only where the model's last operation isn't known.
    """
    function, keywords = unwrap(loss)
    for activation, on_probabilities, on_logits in _PAIRS:
        if function is not on_probabilities and function is not on_logits:
            continue
        body, last = model.split_activation()
        last_function, last_keywords = unwrap(last)
        axis = keywords.get("axis", -1)
        if last_function is activation or last is identity:
            gives_probabilities = last_function is activation
        else:
            gives_probabilities = _are_probabilities(sample_output(), activation, axis, function is on_logits)
        name, right = activation.__name__, (on_probabilities if gives_probabilities else on_logits)
        if function is not right:
            fault = f"ends in {name}, which {function.__name__} would apply again"
            if not gives_probabilities:
                fault = f"doesn't end in {name}, but {function.__name__} takes probabilities"
            remedy = f"{'remove' if gives_probabilities else 'add'} the {name}"
            raise ValueError(f"the model {fault}: use jf.{right.__name__}, or {remedy}")
        if last_function is activation and last_keywords in ({"axis": axis}, {} if axis == -1 else None):
            kept = {name: value for name, value in keywords.items() if name != "eps"}
            return body, functools.partial(on_logits, **kept) if kept else on_logits, last
    return model, loss, identity


def _are_probabilities(output: Any, activation: Any, axis: Any, surely: bool) -> bool:
    """Whether outputs could be probabilities or, with `surely`, can hardly be anything else."""
    output = np.asarray(output, np.float32)
    if not surely:
        return bool(output.min() >= 0 and output.max() <= 1.001)
    sums_to_one = np.allclose(output.sum(axis), 1, atol=1e-4) and output.shape[axis] > 1
    return activation is softmax and output.min() >= 0 and sums_to_one
