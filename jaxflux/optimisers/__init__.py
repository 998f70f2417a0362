"""Flux's optimisers: optax's update rules under Flux's names and defaults."""

from . import adam, base, modifiers, rules
from .adam import *
from .base import *
from .modifiers import *
from .rules import *

__all__: list[str] = []
__all__ += adam.__all__
__all__ += base.__all__
__all__ += modifiers.__all__
__all__ += rules.__all__
