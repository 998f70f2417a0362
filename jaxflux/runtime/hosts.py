"""The processes of a job that runs on several hosts.

A program on several hosts waits for all of them, so they must all make the same calls. They therefore meet
before each one. A host that has failed comes to the next meeting too, and says so, and all leave together.
"""

import atexit
import contextlib
import functools
import os
import pickle
import sys
from collections.abc import Collection, Generator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..blocks import block

# Most messages fit in so many bytes, and so need one exchange. Long ones go in pieces.
_SHORT, _LONG = 256, 2**22
_FAILED = "an error"
# The name under which an exception notes whether the other hosts know of it, or can't be told.
_TOLD = "_hosts_told"


class HostError(RuntimeError):
    """Another host of the job has failed, or can't be reached."""


class Hosts:
    """The owners of `devices`. With only one, every method does what is left of its work, at no cost."""

    # Whether the last attempt to work together has failed. JAX would then wait for the others at exit.
    are_cut_off = False
    have_met = False

    def __init__(self, devices: Collection[Any]) -> None:
        self._devices = sorted(devices, key=lambda device: device.id)
        self.numbers = sorted({device.process_index for device in devices})
        self.are_several = len(self.numbers) > 1
        # This process's place among them.
        self.own = self.numbers.index(jax.process_index()) if self.are_several else 0

    def exchange[Value](self, topic: str, value: Value = None) -> list[Value]:  # type: ignore[assignment]
        """Each host's value. If a host has failed, or has come about another topic, all raise."""
        if not self.are_several:
            return [value]
        messages = self._meet(topic, value)
        for number, (theirs, reason) in zip(self.numbers, messages):
            if theirs == _FAILED:
                raise _told(HostError(f"this call can't go on, since host {number} has failed: {reason}"))
        if len({theirs for theirs, _ in messages}) > 1:
            places = "; ".join(f"host {n} at {theirs}" for n, (theirs, _) in zip(self.numbers, messages))
            raise _told(
                HostError(
                    f"the hosts have gone different ways: {places}. All must make the same calls with the "
                    "same options, and with the same data unless that is jf.per_host(data)"
                )
            )
        return [value for _, value in messages]

    def require_same(self, name: str, value: Any, remedy: str) -> None:
        values = self.exchange(name, value)
        for number, theirs in zip(self.numbers, values):
            if theirs != values[0]:
                raise _told(ValueError(f"hosts {self.numbers[0]} and {number} differ in {name}. {remedy}"))

    @block
    def together(self) -> Generator[None]:
        """A block that raises on all hosts if it raises on one."""
        try:
            yield
        except BaseException as error:
            if self.are_several and _TOLD not in vars(error):
                try:
                    self._meet(_FAILED, repr(error)[:1000])
                    _told(error)
                except HostError:
                    _told(error, False)
            raise
        self.exchange("the end of a call")

    @block
    def in_step(self, topic: str, checksum: int = 0) -> Generator[None]:
        """A block that runs a program on all hosts, and waits for it. `checksum` is the program's."""
        if len(set(self.exchange(topic, checksum))) > 1:
            raise _told(
                ValueError(
                    "the hosts compute different things. All must have the same model, loss, optimiser and "
                    "options, with dicts in the same order, and capture the same arrays. A layer that was "
                    "fitted to each host's own data differs too"
                )
            )
        try:
            yield
        except BaseException as error:
            # The others may still be waiting in that program, and would come to no meeting.
            if self.are_several and _TOLD not in vars(error):
                _told(error, False)
            raise

    def _meet(self, topic: str, value: Any) -> list[tuple[str, Any]]:
        message = pickle.dumps((topic, value))
        message = len(message).to_bytes(8) + message
        try:
            received = self._gather(message, _SHORT)
            if (longest := 8 + max(int.from_bytes(one[:8]) for one in received)) > _SHORT:
                size = min(_LONG, 1 << (longest - 1).bit_length())
                pieces = [
                    self._gather(message[start : start + size], size) for start in range(0, longest, size)
                ]
                received = [b"".join(parts) for parts in zip(*pieces)]
        except Exception as error:
            raise _told(HostError(f"another host can't be reached: {error}"), False) from error
        Hosts.have_met, Hosts.are_cut_off = True, False
        return [pickle.loads(one[8:]) for one in received]

    def _gather(self, message: bytes, size: int) -> list[bytes]:
        speakers = tuple(next(one for one in self._devices if one.process_index == n) for n in self.numbers)
        own = np.frombuffer(message[:size].ljust(size, b"\0"), np.uint8)[None]
        with jax.set_mesh(None):
            rows = jax.make_array_from_callback((len(speakers), size), _one_each(speakers), lambda _: own)
        return [row.tobytes() for row in whole_on_host(rows)]


@functools.cache
def _one_each(devices: tuple[Any, ...]) -> NamedSharding:
    return NamedSharding(Mesh(np.array(devices), ("hosts",)), PartitionSpec("hosts"))


def hosts_of(tree: Any) -> Hosts:
    """Those that hold the arrays of `tree`."""
    arrays = filter(spans_hosts, jax.tree.leaves(tree))
    return Hosts(next((array.sharding.device_set for array in arrays), ()))


def spans_hosts(array: Any) -> bool:
    is_array = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return is_array and not array.is_fully_addressable


def is_split_over_hosts(array: Any) -> bool:
    return spans_hosts(array) and not array.is_fully_replicated


def whole_on_host(array: Any) -> np.ndarray:
    """`array` in NumPy. If it is split over hosts, all of them must call this."""
    if is_split_over_hosts(array):
        with jax.set_mesh(None), jax.disable_jit(False):
            array = jax.device_put(array, NamedSharding(array.sharding.mesh, PartitionSpec()))
    return np.asarray(array)


def can_still_meet(error: BaseException) -> bool:
    return vars(error).get(_TOLD, True)


def _told[Error: BaseException](error: Error, has_reached_all: bool = True) -> Error:
    vars(error)[_TOLD], Hosts.are_cut_off = has_reached_all, not has_reached_all
    return error


# Registered at import, so that it runs after the user's own handlers and just before JAX's.
@atexit.register
def _leave_without_waiting() -> None:
    """After a failure JAX would wait minutes for the other hosts, which in turn wait for this one."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_exc", None)
    if Hosts.are_cut_off or (Hosts.have_met and error and jax.distributed.is_initialized()):
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                stream.flush()
        os._exit(130 if isinstance(error, KeyboardInterrupt) else 1)
