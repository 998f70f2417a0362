"""Array maths, each piece in its plain `jax.lax` form and in a form tuned for the CPU.

Which form runs follows from the platform and the shapes alone (choice.py), so results repeat.
"""

from .choice import default_platform, is_debugging, is_jit_disabled, is_tuned, tuned_for_cpu
from .convolution import correlate
from .dense import affine, is_tall, matmul
from .hints import stored
from .layout import (
    activate,
    add_bias,
    all_finite,
    classes_outward,
    first_largest,
    flatten,
    merge_heads,
    split_heads,
)
from .normalisation import moments, normalise_channels
from .pooling import max_pool, mean_pool
from .recurrence import recur

__all__ = [
    "activate",
    "add_bias",
    "affine",
    "all_finite",
    "classes_outward",
    "correlate",
    "default_platform",
    "first_largest",
    "flatten",
    "is_debugging",
    "is_jit_disabled",
    "is_tall",
    "is_tuned",
    "matmul",
    "max_pool",
    "mean_pool",
    "merge_heads",
    "moments",
    "normalise_channels",
    "recur",
    "split_heads",
    "stored",
    "tuned_for_cpu",
]
