"""Models to and from other libraries."""

from .flax import from_flax, to_flax
from .flux import params_from_flux
from .flux_file import read_flux_state
from .torch import params_from_torch
from .torch_layers import PReLU, TorchGRU, TorchGRUCell

__all__ = [
    "PReLU",
    "TorchGRU",
    "TorchGRUCell",
    "from_flax",
    "params_from_flux",
    "params_from_torch",
    "read_flux_state",
    "to_flax",
]
