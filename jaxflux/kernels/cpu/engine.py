"""Turning a kernel's text into machine code, on a thread of its own while XLA compiles the program round it.

XLA must know a handler before it compiles, so a kernel first gets a stub. That calls the function in its
slot, and waits for it if it isn't there yet (ffi.ll).
"""

import concurrent.futures
import ctypes
import functools
import hashlib
import importlib.resources
import itertools
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from ...cache import store
from .host import Host, ffi_version, find_host

_STUBS_AT_A_TIME = 32
_worker = concurrent.futures.ThreadPoolExecutor(1, "jaxflux-kernels")
_names: set[str] = set()
_lock = threading.Lock()

# CPython's own locks can be waited for in machine code, on any system and without the interpreter.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_release = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_release_lock", ctypes.pythonapi))


class _Slot(ctypes.Structure):
    """The lock is held until the kernel's function is there, or has failed to compile."""

    _fields_ = [(name, ctypes.c_void_p) for name in ("function", "lock", "acquire", "release")]


def registered(host: Host, text: str, kind: str) -> str:
    """The name under which XLA knows the function `@ENTRY` of this text. It follows from the code, as caches
    of programs need."""
    name = f"jaxflux_{kind}_{_key(host, text)}"
    _register(host, name, lambda engine: engine.machine_code(name, text.replace("@ENTRY", f"@{name}")))
    return name


def load_all(names: Sequence[str]) -> bool:
    """Makes kernels known that an earlier process has compiled. False if one isn't in the cache."""
    found = {name: store.read(name) for name in names if name not in _names}
    if None in found.values() or (host := find_host()) is None:
        return False
    for name, code in found.items():
        _register(host, name, lambda _, code=code: code)  # type: ignore[misc]
    return True


def _key(host: Host, text: str) -> str:
    import llvmlite

    return hashlib.sha256(f"{host}{sys.platform}{llvmlite.__version__}{text}".encode()).hexdigest()[:24]


def _register(host: Host, name: str, code_from: Callable[[_Engine], bytes]) -> None:
    with _lock:
        if name in _names:
            return
        engine = _engine(host)
        stub, slot = engine.free_stub()
        slot.acquire, slot.release = (ctypes.cast(f, ctypes.c_void_p) for f in (_acquire, _release))
        slot.lock = _new_lock()
        _acquire(slot.lock, 1)
        fill = functools.partial(engine.fill, slot, name, code_from)
        try:
            _worker.submit(fill)
        except RuntimeError:
            # Once the main thread has ended, Python takes no more work for other threads.
            fill()
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(stub)), platform="cpu")
        _names.add(name)


class _Engine:
    """It holds the machine code for as long as the process lives, as XLA can't forget a handler."""

    def __init__(self, host: Host) -> None:
        from llvmlite import binding as llvm

        target = llvm.Target.from_default_triple()
        machine = lambda: target.create_target_machine(host.name, host.features, opt=2, jit=True)
        self._llvm, self._host, self._machine = llvm, host, machine()
        self._jit = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine())
        self._stubs: list[tuple[int, _Slot]] = []
        self._numbers, self._lock = itertools.count(), threading.Lock()
        self._add_text(importlib.resources.files(__package__).joinpath("ffi.ll").read_text())

    def fill(self, slot: _Slot, name: str, code_from: Callable[[_Engine], bytes]) -> None:
        try:
            self._add(code_from(self))
            slot.function = self._jit.get_function_address(name)
        except Exception:
            logging.getLogger(__name__).exception("The kernel %s did not compile", name)
        finally:
            _release(slot.lock)

    def machine_code(self, key: str, text: str) -> bytes:
        """The object file for this text, from the cache if it is there."""
        if (code := store.read(key)) is not None:
            return code
        llvm: Any = self._llvm
        module, passes = llvm.parse_assembly(text), llvm.create_new_module_pass_manager()
        module.verify()
        # The code is tiled and vectorised as it is written, so variables need only become registers.
        passes.add_sroa_pass()
        passes.run(module, llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options(1)))
        store.write(key, code := self._machine.emit_object(module))
        return code

    def free_stub(self) -> tuple[int, _Slot]:
        self._stubs = self._stubs or list(self._new_stubs())
        return self._stubs.pop()

    def _new_stubs(self) -> Iterator[tuple[int, _Slot]]:
        numbers, (major, minor) = list(itertools.islice(self._numbers, _STUBS_AT_A_TIME)), ffi_version()
        stub = lambda n: (
            f"@slot.{n} = global [4 x ptr] zeroinitializer\n"
            f"define ptr @stub.{n}(ptr %frame) noinline optnone nounwind {{\n"
            f"%e = call ptr @jaxflux_handle(ptr %frame, ptr @slot.{n}, i32 {major}, i32 {minor})\n"
            "ret ptr %e }"
        )
        self._add_text("\n".join(["declare ptr @jaxflux_handle(ptr, ptr, i32, i32)", *map(stub, numbers)]))
        for n in numbers:
            slot = _Slot.from_address(self._jit.get_global_value_address(f"slot.{n}"))
            yield self._jit.get_function_address(f"stub.{n}"), slot

    def _add_text(self, text: str) -> None:
        self._add(self.machine_code(f"jaxflux_handler_{_key(self._host, text)}", text))

    def _add(self, code: bytes) -> None:
        with self._lock:
            self._jit.add_object_file(self._llvm.ObjectFileRef.from_data(code))
            self._jit.finalize_object()


_engine = functools.cache(_Engine)
