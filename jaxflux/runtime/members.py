"""An ensemble: a function of one run's state as a function of many."""

from typing import Any

import jax

from ..arrays import Tree, count_rows
from ..descriptions import Description
from .cpu.sharing import join_shares, own_window


class Members(Description, builtin=True):
    """`function` for each member along the first axis of its first argument. Each core takes its own."""

    function: Any
    in_turn: bool
    cores: int

    def __call__(self, members: Tree, *shared: Any) -> Tree:
        total = count_rows(members)
        own = own_window(total, self.cores).cut(members)
        one = lambda member: self.function(member, *shared)
        return join_shares(jax.lax.map(one, own) if self.in_turn else jax.vmap(one)(own), total, self.cores)
