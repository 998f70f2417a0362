"""Models to and from other libraries."""

from .flux import params_from_flux
from .flux_file import read_flux_state

__all__ = ["params_from_flux", "read_flux_state"]
