"""An ensemble: a function of one run's state as a function of many, of which each device has its own."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec

from ..arrays import Tree, on_key_data
from ..descriptions import Description
from ..kernels import tuned_for_cpu
from .compiler import Jitted, Run, jit_plainly, jit_program
from .placement import Placement
from .shares import is_spread, place
from .spread import AXIS, Spread


class Members(Description, builtin=True):
    """`function` for each member along the first axis of its first argument."""

    function: Any
    in_turn: bool

    def __call__(self, members: Tree, *shared: Any) -> Tree:
        one = lambda member: self.function(member, *shared)
        return jax.lax.map(one, members) if self.in_turn else jax.vmap(one)(members)


class Apart(Spread, builtin=True):
    """Each device runs the whole program by itself. The user gets the results at `home`.

    With so many `members`, each device holds only its own: in the first argument and in the outputs. The last
    member is repeated to give all devices equally many.
    """

    splits_rows: bool = False
    home: Placement = Placement("cpu")
    members: int | None = None

    def put(self, tree: Tree) -> Tree:
        if self.members is None:
            return self.put_whole(tree)
        by_member, room = self._along(0, [AXIS]), self.members + -self.members % len(self.ids)
        filled = lambda a: a if len(a) == room else np.asarray(a)[np.minimum(np.arange(room), len(a) - 1)]
        return jax.tree.map(lambda array: on_key_data(lambda a: place(filled(a), by_member), array), tree)

    def local(self, tree: Tree) -> Tree:
        return on_key_data(lambda tree: jax.device_put(self.fetch(tree), self.own_device), tree)

    def fetch(self, tree: Tree) -> Tree:
        whole = super().fetch(tree)
        return whole if self.members is None else jax.tree.map(lambda a: a[: self.members], whole)

    def trace(self, function: Callable[..., Any], args: tuple[Any, ...], tuned: bool) -> tuple[Any, Tree]:
        first, *others = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), args)
        if self.members is not None:
            first = jax.tree.map(lambda a: a.update(shape=(len(a) // len(self.ids), *a.shape[1:])), first)
        make = jax.make_jaxpr(
            lambda *args: function(*args), axis_env=[(AXIS, len(self.ids))], return_shape=True
        )
        with tuned_for_cpu(tuned and self.platform == "cpu", threads=1):
            traced, shapes = make(first, *others)
        if any(map(is_spread, traced.consts)):
            raise ValueError(
                "the model or the objective captures a sharded array, but here each device works by itself: "
                "capture jax.device_get(array) in its place"
            )
        return traced, shapes

    def compile(self, run: Run, traced: Any, tuned: bool, donates: bool) -> Jitted:
        if len(self.ids) > 1:
            whole = PartitionSpec()
            own = whole if self.members is None else PartitionSpec(AXIS)
            run = jax.shard_map(run, mesh=self.mesh, in_specs=(whole, own), out_specs=own, check_vma=False)
        if not tuned:
            return jit_plainly(run, self.platform)
        return jit_program(run, traced, self.platform, donates, threads=False)


def for_members(home: Placement, members: int) -> Placement:
    """`home`, with all the data on each device if there are enough members to give each its own."""
    if not isinstance(home, Spread) or home.stay_spread or members < len(home.ids):
        return home
    return Spread(home.platform, home.ids, splits_rows=False)


def by_members(home: Placement, members: int | None) -> Placement:
    """Where the programs run, for a `home` that `for_members` gave."""
    is_apart = members is not None and len(home.ids) > home.shares
    return Apart(home.platform, home.ids, home=home, members=members) if is_apart else home
