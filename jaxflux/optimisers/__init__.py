"""Flux's optimisers: optax's update rules under Flux's names and defaults."""

from typing import TYPE_CHECKING

from . import adam, base, levenberg_marquardt, modifiers, rules
from .adam import *
from .base import *
from .levenberg_marquardt import *
from .modifiers import *
from .rules import *

# Type checkers can't compute this list, and follow the imports above.
if not TYPE_CHECKING:
    __all__ = [*adam.__all__, *base.__all__, *levenberg_marquardt.__all__, *modifiers.__all__, *rules.__all__]
