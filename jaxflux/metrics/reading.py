"""How a model's output is to be read: as probabilities or as logits, and so where two classes part."""

import contextvars
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..losses.traits import CHANCE, CHANCES, DISTANCE, LOGIT, LOGITS, VALUES, LossTraits
from ..traces.endings import DISTRIBUTION, LOG_DISTRIBUTION, PROBABILITIES, SCORES, Ending

# Where neither the model nor a loss tells: the output of a matrix product, or of anything else.
UNBOUNDED, UNTOLD = "unbounded", "untold"


class Reading(NamedTuple):
    """A kind of prediction, and the value above which a single one stands for the second of two classes."""

    kind: str
    threshold: float | None = None
    # Where the classes are.
    axis: Any = -1


# While a metric runs: the model's output, and how to read it.
current = contextvars.ContextVar[tuple[Any, Reading] | None]("reading", default=None)


def reading_of(ending: Ending, traits: LossTraits, loss: Any = None, output: Any = None) -> Reading:
    """From how the model ends, or else from the loss that it is trained with. `output` has its shape."""
    kinds: dict[Any, str] = {PROBABILITIES: CHANCE, DISTRIBUTION: CHANCES, LOG_DISTRIBUTION: LOGITS}
    kind = kinds.get(ending.kind) or traits.takes or _kind_by_trial(loss, output)
    thresholds: dict[Any, float] = {
        CHANCE: 0.5,
        VALUES: 0.5,
        LOGIT: 0.0,
        DISTANCE: traits.keywords.get("margin", 1) / 2,
    }
    return Reading(
        kind or (UNBOUNDED if ending.kind == SCORES else UNTOLD), thresholds.get(kind), traits.axis
    )


def _kind_by_trial(loss: Any, output: Any) -> str | None:
    """Two classes part at the prediction that costs as much for the one as for the other."""
    shape = getattr(output, "shape", ())
    for kind, threshold in (
        ((LOGIT, 0.0), (VALUES, 0.5)) if loss and shape and shape[1:][-1:] in ((), (1,)) else ()
    ):
        try:
            with jax.debug_nans(False):
                costs = [float(loss(jnp.full(shape, threshold), jnp.full(shape, y))) for y in (0.0, 1.0)]
        except Exception:  # The loss takes other targets.
            continue
        if np.isfinite(costs).all() and np.isclose(costs[0], costs[1], rtol=1e-4, atol=0):
            return kind
    return None


def threshold_for(reading: Reading | None, scores: Any, target: Any, counts: Any) -> tuple[Any, Any]:
    """Where two classes part, and whether that is certain. `counts` says which entries have weight."""
    has_signs = jnp.any((target == -1) & counts)
    if reading is not None and reading.threshold is not None:
        return jnp.where(has_signs & (reading.kind == VALUES), 0, reading.threshold), True
    are_chances = ~jnp.any(((scores < 0) | (scores > 1 + 1e-6)) & counts)
    if reading is None:
        return jnp.where(has_signs, 0, 0.5), has_signs | are_chances
    are_chances &= reading.kind == UNTOLD
    may_be_logits = (reading.kind != UNTOLD) | jnp.any((scores < 0) & counts)
    # An unbounded output is a logit, unless it was fitted to 0 and 1 as it is. Then the values say so.
    total = lambda values: jnp.sum(jnp.where(counts, values, 0))
    errors = [total((scores > threshold) != (target > 0.5)) for threshold in (0, 0.5)]
    misfits = [total((guess - target) ** 2) for guess in (jax.nn.sigmoid(scores), scores)]
    looks_fitted = (errors[1] < errors[0]) & (misfits[1] < misfits[0])
    return jnp.where(are_chances & ~has_signs, 0.5, 0), has_signs | are_chances | (
        may_be_logits & ~looks_fitted
    )


AMBIGUOUS = (
    "these scores could be logits, whose classes part at 0, or estimates of the targets, which part at 0.5. "
    "Say which, as in functools.partial(jf.accuracy, threshold=0)"
)
