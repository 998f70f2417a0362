"""From a kernel's description to a call in a JAX program."""

import dataclasses
import functools
import math
import mmap
import threading
from typing import NamedTuple

import jax
import jax.numpy as jnp

from .code import ZERO, Code, View
from .engine import registered
from .host import Host

Shape = tuple[int, ...]

# In cycles: the least work for which one more thread is worth waking.
_WORTH_A_THREAD = 40_000
_HUGE_PAGE = 2**21
_lock = threading.Lock()


class Target(NamedTuple):
    """What a kernel is built for: the processor, and how many threads it may use."""

    host: Host
    threads: int

    def parts_for(self, cycles: float, most: int) -> int:
        return max(1, min(self.threads, most, int(cycles // _WORTH_A_THREAD)))


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A subclass describes one, for float32 arrays. Equal descriptions are compiled once."""

    host: Host
    parts: int

    def write(self, code: Code) -> None:
        raise NotImplementedError

    def close(self, code: Code) -> None:
        """Writes what runs once, after all parts."""

    def call(
        self, arrays: list[jax.Array], shapes: list[Shape], in_place: dict[int, int] | None = None
    ) -> list[jax.Array]:
        """`in_place` tells for some inputs which output takes over their memory."""
        if any(array.dtype not in (jnp.float32, jnp.int32) for array in arrays):
            raise TypeError(f"{self} takes only float32, and int32 for indices")
        with _lock:
            name = _compiled(self, tuple(array.size for array in arrays), tuple(map(math.prod, shapes)))
        results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        return list(jax.ffi.ffi_call(name, results, input_output_aliases=in_place)(*arrays))


def add_rows(code: Code, rows: View, total: View) -> None:
    """Adds up what the parts have summed, in an order that is always the same."""
    for start, count in code.tiles(total.size, code.lanes):
        running = code.variable(ZERO)
        for row in code.loop(rows.size // total.size):
            term = code.load(code.moved(code.moved(rows, start), row, total.size), 0, count)
            running.set(code.add(running.get(), term))
        code.store(running.get(), code.moved(total, start), 0, count)


def _ask_for_huge_pages(code: Code) -> None:
    """XLA takes fresh memory for each run of a large program, and to fault it in by small pages is slow."""
    for view in code.outputs:
        if hasattr(mmap, "MADV_HUGEPAGE") and 4 * view.size >= _HUGE_PAGE // 2:
            start = code.value(f"ptrtoint ptr {view.pointer} to i64")
            ends = start, code.value(f"add i64 {start}, {4 * view.size + _HUGE_PAGE - 1}")
            first, end = (code.value(f"and i64 {place}, {-_HUGE_PAGE}") for place in ends)
            length = code.value(f"sub i64 {end}, {first}")
            code.globals["declare i32 @madvise(i64, i64, i32)"] = None
            code.value(f"call i32 @madvise(i64 {first}, i64 {length}, i32 {mmap.MADV_HUGEPAGE})")


@functools.cache
def _compiled(kernel: Kernel, inputs: Shape, outputs: Shape) -> str:
    """The name under which XLA knows the kernel."""
    lines, declared = [], dict[str, None]()
    stages = (
        ("opening", _ask_for_huge_pages, 1),
        ("kernel", kernel.write, kernel.parts),
        ("closing", kernel.close, 1),
    )
    for name, write, parts in stages:
        write(code := Code(kernel.host, inputs, outputs, parts, name))
        head = f"define private void @{name}(ptr %inputs, ptr %outputs, i64 %part) #0 {{"
        lines += [head, *code.variables, *code.lines, "ret void", "}"]
        declared |= code.globals
    given = f"ptr %frame, ptr @opening, ptr @kernel, i64 {kernel.parts}, ptr @closing"
    text = "\n".join(
        [
            "%Buffer = type { i64, ptr, i32, ptr }",
            *declared,
            *lines,
            "declare void @jaxflux_run(ptr, ptr, ptr, i64, ptr)",
            f"define void @ENTRY(ptr %frame) {{ call void @jaxflux_run({given}) ret void }}",
            f'attributes #0 = {{ nounwind "min-legal-vector-width"="{32 * kernel.host.lanes}" }}',
        ]
    )
    return registered(kernel.host, text, type(kernel).__name__.lower())
