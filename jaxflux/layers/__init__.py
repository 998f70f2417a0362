"""Layers: descriptions of a computation, which hold no arrays. One file a family."""

from typing import TYPE_CHECKING

from . import (
    attention,
    base,
    bidirectional,
    cells,
    common,
    composite,
    connections,
    containers,
    convolution,
    dense,
    dropout,
    embedding,
    ensemble,
    inspection,
    normalisation,
    padded,
    pooling,
    recurrent,
    reshaping,
    sizes,
    surgery,
    tabular,
    weightnorm,
)
from .attention import *
from .base import *
from .bidirectional import *
from .cells import *
from .common import *
from .composite import *
from .connections import *
from .containers import *
from .convolution import *
from .dense import *
from .dropout import *
from .embedding import *
from .ensemble import *
from .inspection import *
from .normalisation import *
from .padded import *
from .pooling import *
from .recurrent import *
from .reshaping import *
from .sizes import *
from .surgery import *
from .tabular import *
from .weightnorm import *

# Type checkers can't compute this list, and follow the imports above.
if not TYPE_CHECKING:
    __all__ = [
        *attention.__all__,
        *base.__all__,
        *bidirectional.__all__,
        *cells.__all__,
        *common.__all__,
        *composite.__all__,
        *connections.__all__,
        *containers.__all__,
        *convolution.__all__,
        *dense.__all__,
        *dropout.__all__,
        *embedding.__all__,
        *ensemble.__all__,
        *inspection.__all__,
        *normalisation.__all__,
        *padded.__all__,
        *pooling.__all__,
        *recurrent.__all__,
        *reshaping.__all__,
        *sizes.__all__,
        *surgery.__all__,
        *tabular.__all__,
        *weightnorm.__all__,
    ]
