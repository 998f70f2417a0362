"""scikit-learn's metrics, which take the truth first, and then values, classes or probabilities."""

import functools
import sys
from typing import Any

import numpy as np

from ..descriptions import parameters_of
from ..losses.traits import CHANCE, CHANCES, LOGIT, VALUES
from .reading import AMBIGUOUS, UNTOLD, Reading, threshold_for

# These rank the columns of each row, so they take both matrices as they are.
_RANKINGS = "coverage_error dcg_score label_ranking_average_precision_score label_ranking_loss ndcg_score"


def is_scikits(function: Any) -> bool:
    function = function.func if isinstance(function, functools.partial) else function
    # Nothing is imported: whoever has one of these functions has loaded their module.
    return getattr(sys.modules.get("sklearn.metrics"), getattr(function, "__name__", ""), None) is function


def measure(function: Any, reading: Reading, output: Any, y: Any, weights: Any = None) -> Any:
    """The metric on a model's output. Each step of a sequence, or each pixel, counts as a sample."""
    output, y = np.asarray(output, float), np.asarray(y)
    width = output.shape[-1] if output.ndim > 1 else 1
    samples, output = output.shape[: max(1, output.ndim - 1)], output.reshape(-1, width)
    y, keywords = y.reshape(len(output), -1), {}
    if weights is not None:
        weights = np.asarray(weights).reshape(weights.shape + (1,) * (len(samples) + 1 - weights.ndim))
        if weights.shape[-1] > 1:
            raise ValueError("scikit-learn's metrics take one weight a sample, not one for each column")
        weights = np.broadcast_to(weights[..., 0], samples).ravel()
        output, y, keywords["sample_weight"] = (array[weights != 0] for array in (output, y, weights))
    plain, parameters = getattr(function, "func", function), parameters_of(function)
    if "sample_weight" not in parameters:
        keywords.clear()
    if plain.__module__.endswith("_regression") or plain.__name__ in _RANKINGS.split():
        return function(y, output, **keywords)
    wanted = list(parameters)[1]
    wants_chances = wanted.startswith(("y_prob", "y_score"))
    truth, classes, chances, scores = _as_classes(reading, output, y, only_ranks=wanted == "y_score")
    positive = parameters["pos_label"].default if "pos_label" in parameters else None
    if positive in (0, -1) and chances.ndim == 1:
        chances, scores = 1 - chances, -scores
    # Large logits all have the probability 1, and so lose their order. Only the top k read a score's value.
    ranks = (
        wanted == "y_score"
        and "k" not in parameters
        and scores.shape == truth.shape
        and reading.kind not in (CHANCE, CHANCES)
    )
    guess = scores if wanted == "pred_decision" or ranks else chances if wants_chances else classes
    if guess.ndim > truth.ndim and "labels" in parameters and parameters["labels"].default is None:
        keywords["labels"] = np.arange(width)
    return function(truth, guess, **keywords)


def _as_classes(
    reading: Reading, output: np.ndarray, y: np.ndarray, only_ranks: bool
) -> tuple[np.ndarray, ...]:
    """The true classes and the predicted ones, the probabilities, and the scores that those come from."""
    one_of_many = y.shape != output.shape or (
        output.shape[1] > 1 and reading.kind not in (CHANCE, LOGIT) and np.allclose(y.sum(1), 1, atol=0.05)
    )
    if not one_of_many:
        threshold, is_certain = threshold_for(reading, output, y, True)
        if not (is_certain or only_ranks):
            raise ValueError(AMBIGUOUS.partition("Say")[0] + "End the model in sigmoid, or wrap the metric")
        chances = output if threshold else np.exp(-np.logaddexp(0, -output))
        low = -1 if (y == -1).any() else 0
        found = np.where(y > 0.5, 1, low), np.where(output > threshold, 1, low), chances, output
        return tuple(array[:, 0] if output.shape[1] == 1 else array for array in found)
    are_chances = reading.kind in (CHANCE, CHANCES) or (
        reading.kind in (UNTOLD, VALUES) and output.min() >= 0 and np.allclose(output.sum(1), 1, atol=1e-3)
    )
    chances = output if are_chances else np.exp(output - output.max(1, keepdims=True))
    chances = chances / chances.sum(1, keepdims=True)
    truth = y.argmax(1) if y.shape == output.shape else y[:, 0].astype(int)
    if output.shape[1] == 2:
        return truth, output.argmax(1), chances[:, 1], output[:, 1] - output[:, 0]
    return truth, output.argmax(1), chances, output
