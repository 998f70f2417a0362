"""Array maths, each piece in its plain `jax.lax` form and in a form tuned for the CPU."""

from .compiler import compiler_options
from .convolution import correlate
from .dense import add_bias, affine
from .pooling import max_pool, mean_pool

__all__ = ["add_bias", "affine", "compiler_options", "correlate", "max_pool", "mean_pool"]
