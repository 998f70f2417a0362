"""Models to and from other libraries."""

from .flax import from_flax, to_flax
from .flux import params_from_flux
from .flux_file import read_flux_state

__all__ = ["from_flax", "params_from_flux", "read_flux_state", "to_flax"]
