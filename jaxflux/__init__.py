"""Flux's way of building and training neural networks, as pure functions on JAX."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import (
    activation_functions,
    decoding,
    evaluation,
    initialisers,
    labels,
    layers,
    losses,
    metrics,
    optimisers,
    prediction,
    runtime,
    saving,
    training,
    trees,
)
from . import augment as augment
from .activation_functions import *
from .cache.patches import remember_code as _remember_code
from .decoding import *
from .evaluation import *
from .initialisers import *
from .labels import *
from .layers import *
from .losses import *
from .metrics import *
from .optimisers import *  # type: ignore[no-redef]
from .prediction import *
from .runtime import *
from .saving import *
from .training import *
from .trees import *

if TYPE_CHECKING:
    from . import datasets as datasets
    from . import export as export
    from . import images as images
    from . import interop as interop
    from . import plot as plot
    from . import sklearn as sklearn

__version__ = "0.1.0"
# Type checkers can't compute this list, and follow the imports above.
if not TYPE_CHECKING:
    __all__ = [
        *activation_functions.__all__,
        *decoding.__all__,
        *evaluation.__all__,
        *initialisers.__all__,
        *labels.__all__,
        *layers.__all__,
        *losses.__all__,
        *metrics.__all__,
        *optimisers.__all__,
        *prediction.__all__,
        *runtime.__all__,
        *saving.__all__,
        *training.__all__,
        *trees.__all__,
    ]

# These load heavy libraries, so each is imported when first used.
_ON_DEMAND = ("datasets", "export", "images", "interop", "plot", "sklearn")


# A type checker that saw this would accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> ModuleType:
        if name in _ON_DEMAND:
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals()["__all__"], "augment", *_ON_DEMAND]


_remember_code()
