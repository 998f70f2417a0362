"""Array maths, each piece in its plain `jax.lax` form and in a form tuned for the CPU.

Which form runs follows from the platform and the shapes alone (choice.py), so results repeat.
"""

from .choice import default_platform, tuned_for_cpu
from .compiler import jit_program
from .convolution import correlate
from .dense import affine, matmul
from .layout import activate, add_bias, classes_outward, first_largest, flatten, merge_heads, split_heads
from .normalisation import moments, normalise_channels
from .pooling import max_pool, mean_pool
from .recurrence import recur

__all__ = [
    "activate",
    "add_bias",
    "affine",
    "classes_outward",
    "correlate",
    "default_platform",
    "first_largest",
    "flatten",
    "jit_program",
    "matmul",
    "max_pool",
    "mean_pool",
    "merge_heads",
    "moments",
    "normalise_channels",
    "recur",
    "split_heads",
    "tuned_for_cpu",
]
