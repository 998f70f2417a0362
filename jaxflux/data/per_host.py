"""Data of which each host has a part of its own."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ..runtime.choosing import gathered
from ..runtime.hosts import Hosts, hosts_of
from ..runtime.placement import Placement
from .batches import as_batch, is_at_hand, is_one_batch, is_plain, repeatable
from .loader import DataLoader


class PerHost:
    def __init__(self, data: Any) -> None:
        self.data = data

    @property
    def batches(self) -> Any:
        """The data as something that gives batches, of which arrays without rows have none."""
        if not is_one_batch(self.data):
            return self.data
        is_empty = all(getattr(array, "shape", ())[:1] == (0,) for array in jax.tree.leaves(self.data))
        return [] if is_empty else [self.data]


def per_host(data: Any) -> Any:
    """Says that `data` is this host's own part, as a Grain pipeline that is sharded by process gives it.

    `data` is anything that `train`, `validation=`, `evaluate` or `predict` takes. A step trains on one batch
    of each host together. Hosts may have unequal amounts: one that has run out adds no rows to the epoch's
    last steps. `devices` are by default those of all hosts. With a single process, this is `data` itself.

    >>> batches = [([[1.0]], [[2.0]])]
    >>> jf.per_host(batches) is batches
    True
    """
    return data if jax.process_count() == 1 or isinstance(data, PerHost) else PerHost(data)


def devices_for(devices: Any, params: Any, *data: Any) -> Any:
    """`devices`, which for data that is per host are by default those of all hosts."""
    is_per_host = devices is None and any(isinstance(one, PerHost) for one in data)
    return "all" if is_per_host and not hosts_of(params).are_several else devices


def for_placement(data: Any, placement: Placement) -> Any:
    """`data` as it is read there: without sharded arrays, and per host only if there are several."""
    if isinstance(data, PerHost):
        return data if placement.hosts.are_several else for_placement(data.data, placement)
    may_be_sharded = (placement.ids or jax.device_count() > 1) and is_at_hand(data)
    return gathered(data, placement) if may_be_sharded else data


def same_on_all_hosts(data: Any, placement: Placement) -> Any:
    data = for_placement(data, placement)
    return FromAllHosts(data, placement.hosts) if isinstance(data, PerHost) else data


class FromAllHosts:
    """Each host's batches, for every host. All must go through it together."""

    def __init__(self, data: PerHost, hosts: Hosts) -> None:
        self._own, self._hosts = repeatable(data.batches), hosts

    def __iter__(self) -> Iterator[Any]:
        if is_plain(own := self._own, DataLoader):
            # Every row counts, in one order.
            own = DataLoader(own.data, own.batch_size) if own.named is None else [own.named]
        return (batch for _, batch in from_each_host(map(as_batch, own), self._hosts))


def from_each_host(own: Iterator[Any], hosts: Hosts) -> Iterator[tuple[int, Any]]:
    """All hosts' batches, each with the place of its host."""
    while any(found := hosts.exchange("the next batch", [*map(_in_numpy, itertools.islice(own, 1))])):
        yield from ((host, batch) for host, batches in enumerate(found) for batch in batches)


def _in_numpy(batch: Any) -> Any:
    is_on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(batch))
    return jax.tree.map(np.asarray, batch) if is_on_device else batch
