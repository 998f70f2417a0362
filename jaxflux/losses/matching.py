"""Matching a model's last activation with its loss."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..activation_functions import identity, sigmoid, softmax
from ..traces.endings import DISTRIBUTION, LOG_DISTRIBUTION, PROBABILITIES, SCORES, Ending
from .classification import binarycrossentropy, crossentropy, logitbinarycrossentropy, logitcrossentropy
from .traits import CHANCE, CHANCES, LOGIT, LOGITS, LossTraits, declared

# An activation, the loss on its output, and the same loss on its input.
_PAIRS = ((softmax, crossentropy, logitcrossentropy), (sigmoid, binarycrossentropy, logitbinarycrossentropy))


def on_logits(model: Any, loss: Any) -> tuple[Any, Any, Any]:
    """The model, the loss and the left-off activation to train with, which can't overflow."""
    traits = declared(loss)
    for activation, on_chances, stable in _PAIRS:
        if traits.function is on_chances:
            body, last = model.split_activation()
            settings = getattr(last, "keywords", {})
            if getattr(last, "func", last) is activation and {"axis": -1} | settings == {"axis": traits.axis}:
                kept = {name: value for name, value in traits.keywords.items() if name != "eps"}
                return body, functools.partial(stable, **kept) if kept else stable, last
    return model, loss, identity


def check_squashing(ending: Ending, loss: LossTraits, sample_output: Callable[[], Any]) -> None:
    """Refuses a model that squashes its output twice, or not at all, for this loss.

    `sample_output` is asked for where the trace doesn't settle it. Values can only prove a mismatch.
    """
    if loss.takes not in (CHANCE, CHANCES, LOGIT, LOGITS):
        return
    name = loss.function.__name__
    twin = {a: b for _, *pair in _PAIRS for a, b in (pair, pair[::-1])}.get(loss.function)
    remedy = f"use jf.{twin.__name__}, or " if twin else ""
    if ending.kind == DISTRIBUTION and ending.width == 1:
        raise ValueError("the model ends in softmax of a single value, which is always 1: use sigmoid")
    if ending.previous in (DISTRIBUTION, PROBABILITIES):
        raise ValueError(f"the model ends in {ending.previous} and then {ending.kind}: remove one of them")
    if loss.takes in (LOGIT, LOGITS):
        squashing = ending.kind if ending.is_squashed else None
        if ending.kind is None and _are_chances(sample_output(), loss.axis):
            squashing = DISTRIBUTION
        if squashing or (ending.kind, loss.takes) == (LOG_DISTRIBUTION, LOGIT):
            last = squashing or ending.kind
            raise ValueError(
                f"the model ends in {last}, but {name} takes raw scores: {remedy}remove the {last}"
            )
        return
    if loss.takes == CHANCE:
        fits = ending.is_squashed or (ending.kind is None and _are_chances(sample_output(), None))
    elif ending.kind == DISTRIBUTION and loss.axis == -1 and ending.is_last:
        fits = True
    else:
        fits = ending.kind not in (SCORES, LOG_DISTRIBUTION) and _are_chances(sample_output(), loss.axis)
    if not fits:
        last = "sigmoid" if loss.takes == CHANCE else "softmax"
        raise ValueError(
            f"the model doesn't end in {last}{f' over axis {loss.axis}' * (ending.kind == last)}, "
            f"but {name} takes probabilities: {remedy}add the {last}"
        )


def _are_chances(output: Any, axis: Any) -> bool:
    """Whether these outputs lie between 0 and 1 and, if an axis is given, add up to 1 along it."""
    slack = 1e-3 if output.dtype.itemsize > 2 else 0.03
    output = np.asarray(output, np.float32)
    if not (output.min() >= 0 and output.max() <= 1 + slack):
        return False
    # The padding of sequences is all zeros.
    totals = None if axis is None else output.sum(axis)
    return totals is None or bool(
        totals.size < output.size and totals.any() and np.allclose(totals[totals > 0], 1, 0, slack)
    )
