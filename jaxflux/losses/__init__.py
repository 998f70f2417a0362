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
