"""Array maths, each piece in its plain `jax.lax` form and in a form tuned for the CPU.

Which form runs follows from the platform and the shapes alone (choice.py), so results repeat.
"""

from .choice import default_platform, tuned_for_cpu
from .compiler import ONE_KERNEL, WORTH_SPLITTING, jit_program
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
from .work import Work, work_of

__all__ = [
    "ONE_KERNEL",
    "WORTH_SPLITTING",
    "Work",
    "activate",
    "add_bias",
    "affine",
    "all_finite",
    "classes_outward",
    "correlate",
    "default_platform",
    "first_largest",
    "flatten",
    "is_tall",
    "jit_program",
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
    "work_of",
]
