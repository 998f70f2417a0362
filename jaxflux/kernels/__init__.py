"""Array maths, each piece in its plain `jax.lax` form and in a form tuned for the CPU.

Which form runs follows from the platform and the shapes alone (choice.py), so results repeat.
"""

from .attention import attend, attention_weights, weigh_values
from .cells import run_cell
from .choice import (
    ONE_KERNEL,
    choices,
    default_platform,
    is_debugging,
    is_jit_disabled,
    is_tuned,
    target_for,
    tuned_for_cpu,
    without_tiny_forms,
)
from .convolution import Window, convolve, windows_over
from .cpu.engine import load_all
from .cpu.host import find_host
from .dense import affine, einsum
from .gathering import look_up, take_rows
from .layout import activate, add_bias, classes_outward, first_largest, stored
from .lists import all_finite, target_for_list, update_all
from .normalisation import normalise
from .pooling import max_pool, mean_pool
from .random import bernoulli, fold_in, normal, split, uniform
from .recurrence import recur
from .rows import activated, is_formula

__all__ = [
    "ONE_KERNEL",
    "Window",
    "activate",
    "activated",
    "add_bias",
    "affine",
    "all_finite",
    "attend",
    "attention_weights",
    "bernoulli",
    "choices",
    "find_host",
    "load_all",
    "normal",
    "classes_outward",
    "convolve",
    "default_platform",
    "einsum",
    "first_largest",
    "fold_in",
    "is_debugging",
    "is_formula",
    "is_jit_disabled",
    "is_tuned",
    "max_pool",
    "mean_pool",
    "look_up",
    "normalise",
    "recur",
    "run_cell",
    "split",
    "stored",
    "take_rows",
    "target_for",
    "target_for_list",
    "tuned_for_cpu",
    "uniform",
    "update_all",
    "weigh_values",
    "windows_over",
    "without_tiny_forms",
]
