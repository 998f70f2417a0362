"""Reading batches ahead of the device."""

import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import jax

from ...arrays import Tree, aligned_empty, byte_size, signature
from .batches import Stack

_STACK_BYTES = 2**22
_STACK_BATCHES = 64
_AHEAD = 2


def stack_size(batch: Tree) -> int:
    return min(_STACK_BATCHES, 1 + _STACK_BYTES // (1 + byte_size(batch)))


def until_failure(batches: Iterable[Tree], failure: list[Exception]) -> Iterator[Tree]:
    """Puts an error aside, so that the good batches before it are trained on."""
    try:
        yield from batches
    except Exception as error:
        failure.append(error)


def stack_alike(batches: Iterable[Tree]) -> Iterator[tuple[Stack, int]]:
    """Neighbouring batches of one shape as a stack, and how many of its places they fill.

    A stack's size depends on the shape alone, so each shape compiles once. Each batch is copied as it
    comes, since a loader may use its buffers again.
    """
    stack, shape, filled, failure = None, None, 0, list[Exception]()
    for batch in until_failure(batches, failure):
        if stack is not None and (signature(batch) != shape or filled == stack.count):
            yield stack, filled
            stack = None
        if stack is None:
            count = stack_size(batch)
            stack = Stack(
                jax.tree.map(lambda a, n=count: aligned_empty((n, *a.shape), a.dtype), batch),
                None,
                count,
                False,
            )
            shape, filled = signature(batch), 0
        for places, array in zip(jax.tree.leaves(stack.stacked), jax.tree.leaves(batch)):
            places[filled] = array
        filled += 1
    if stack is not None:
        yield stack, filled
    if failure:
        raise failure.pop()


def prefetch[Item](items: Iterator[Item]) -> Generator[Item]:
    """`items`, computed a little ahead in a thread. Its errors are raised here."""
    ready: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(_AHEAD)
    abandoned = threading.Event()
    # These settings belong to a thread.
    x64, device = jax.enable_x64.value, jax.default_device.value

    def produce() -> None:
        try:
            with jax.enable_x64(x64), jax.default_device(device):
                while not abandoned.is_set():
                    ready.put((next(items), None))
        except BaseException as error:
            ready.put((None, error))

    threading.Thread(target=produce, daemon=True, name="jaxflux-prefetch").start()
    try:
        while True:
            item, error = ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            yield item
    finally:
        abandoned.set()
        # Makes room, so that the thread can finish its last `put` and end.
        while not ready.empty():
            ready.get_nowait()
