"""Flux's losses. Each is `f(prediction, target, *, weights=None, agg=jnp.mean)`.

`weights` has the leading axes of the loss before `agg`: `(N,)` for samples, or `(N, time)` for a mask.
The default `agg` then gives `sum(weights * loss) / sum(weights)`, and any other `agg(weights * loss)`.
An entry of weight 0 counts for nothing, whatever its target holds. Losses compute in float32 or wider.
"""

from typing import TYPE_CHECKING

from . import classification, ctc, distances, overlap
from .classification import *
from .ctc import *
from .distances import *
from .overlap import *

# Type checkers can't compute this list, and follow the imports above.
if not TYPE_CHECKING:
    __all__ = [*classification.__all__, *ctc.__all__, *distances.__all__, *overlap.__all__]

# With the default `agg` these are a mean over samples, so training may cut a batch into slices.
SAMPLE_MEANS = frozenset(
    getattr(family, name) for family in (classification, ctc, distances, overlap) for name in family.__all__
) - {
    dice_coeff_loss,
    label_smoothing,
    tversky_loss,
}
# These take integer classes in place of one-hot targets.
CLASS_LOSSES = frozenset({crossentropy, focal_loss, kldivergence, logitcrossentropy})
