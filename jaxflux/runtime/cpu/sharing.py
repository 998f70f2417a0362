"""In a program that several cores run: taking each core's rows, and putting their results together."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from ...arrays import Tree, count_rows, signature
from ...descriptions import Description
from ...kernels import stored
from ..slicing import Sliced, Window, weighted_by
from ..spread import AXIS


class Shared(Description, builtin=True):
    """A gradient of which each core takes its own rows. A batch that can't be cut, each computes whole."""

    gradient: Sliced
    cores: int

    def __call__(self, params: Any, batch: tuple[Any, ...], key: jax.Array) -> Any:
        if signature(batch).rows in (None, 1):
            return self.gradient(params, batch, key)
        shared, window = own_share(batch, self.cores)
        may_mask = len(shared) == len(batch) or self.gradient.is_separable.takes_masks
        if not (may_mask and self.gradient.may_cut(shared, window.size)):
            return self.gradient(params, batch, key)
        own = self.gradient.within(window, params, shared, key)
        (grads, figures), weight = _mean_over_cores((own.grads, own.figures), own.weight)
        return own._replace(grads=grads, figures=figures, weight=weight)


def own_window(total: int, cores: int) -> Window:
    """This core's rows. The last shares overlap, to be of one size."""
    size = -(-total // cores)
    return Window(0 if cores == 1 else jnp.minimum(lax.axis_index(AXIS) * size, total - size), size)


def own_share(batch: tuple[Any, ...], cores: int) -> tuple[tuple[Any, ...], Window]:
    """`(x, y)` or `(x, y, weights)` with no weight on rows that an earlier core has, and this core's rows."""
    window = own_window(total := count_rows(batch), cores)
    if total % cores:
        batch = weighted_by(jnp.arange(total) >= lax.axis_index(AXIS) * window.size, batch)
    return batch, window


def _mean_over_cores(tree: Tree, weight: jax.Array) -> tuple[Tree, jax.Array]:
    """The weighted mean of all cores' trees, and their total weight, from one exchange."""
    flat, unravel = ravel_pytree(stored((jax.tree.map(lambda a: a * weight, tree), weight)))
    total, weight = unravel(lax.psum(flat, AXIS))
    scale = 1 / jnp.maximum(weight, jnp.finfo(weight.dtype).tiny)
    return jax.tree.map(lambda a, own: (a * scale).astype(own.dtype), total, tree), weight


def join_shares(tree: Tree, total: int, cores: int) -> Tree:
    """All `total` rows, from each core's `own_window` of them."""

    def join(own: jax.Array) -> jax.Array:
        firsts = [min(core * len(own), total - len(own)) for core in range(cores)]
        shares = zip(lax.all_gather(own, AXIS), firsts, [*firsts[1:], total])
        return jnp.concatenate([share[: end - first] for share, first, end in shares])

    return tree if cores == 1 else jax.tree.map(join, tree)
