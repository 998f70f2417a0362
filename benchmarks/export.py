"""`python -m benchmarks.export` times the exported C code beside onnxruntime, on one sample.

Both sides run on one thread and are called from the same Python loop, into buffers made beforehand: the C
code through `ctypes`, and onnxruntime through an I/O binding or through `run`, whichever is faster. The
rounds of the two alternate, and each figure is the median round's time for one call.
"""

import ctypes
import dataclasses
import functools
import json
import platform
import shlex
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pandas as pd
import tyro

import jaxflux as jf

from .workloads import NAMED

# The articles' nets end in probabilities, where the training jobs end in logits.
NETS = {
    name: (jf.Chain(*NAMED[job].model, jf.softmax), NAMED[job].sample)
    for name, job in [("xor", "xor"), ("mnist_mlp", "mlp_mini"), ("mnist_cnn", "cnn")]
}


@dataclasses.dataclass
class Contender:
    """`call` computes the sample, and `result` then gives the output."""

    call: Callable[[], Any]
    result: Callable[[], np.ndarray]


def c_contender(library: Path, x: np.ndarray, like: np.ndarray) -> Contender:
    y = np.zeros_like(like)
    net = ctypes.CDLL(str(library)).net
    net.restype = None
    return Contender(functools.partial(net, *(a.ctypes.data_as(ctypes.c_void_p) for a in (x, y))), lambda: y)


def onnx_contenders(path: Path, x: np.ndarray, like: np.ndarray) -> list[Contender]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    # With the batch size fixed, as it is in the C code, onnxruntime can optimise further.
    options.add_free_dimension_override_by_name("batch", 1)
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    y, binding = np.zeros_like(like), session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    run = functools.partial(session.run, ["y"], {"x": x})
    bound = functools.partial(session.run_with_iobinding, binding)
    return [Contender(bound, lambda: y), Contender(run, lambda: run()[0])]


def measure(name: str, flags: str, rounds: int, calls: int, clock: Callable[[], float]) -> dict[str, Any]:
    model, shape = NETS[name]
    params, x = model.init(0), np.random.default_rng(0).random((1, *shape), np.float32)
    expected = np.asarray(model(params, x))
    with tempfile.TemporaryDirectory() as folder:
        start = clock()
        source = jf.export.to_c(model, params, x, Path(folder) / "net.c")
        exported = clock()
        library = jf.export.compile_c(source, shlex.split(flags))
        row = {"net": name, "export_s": exported - start, "compile_s": clock() - exported}
        row["source_kB"] = source.stat().st_size / 1000
        contenders = [c_contender(library, x, expected)]
        contenders += onnx_contenders(
            jf.export.to_onnx(model, params, x, Path(folder) / "net.onnx"), x, expected
        )
    for contender in contenders:
        contender.call()
        np.testing.assert_allclose(contender.result(), expected, atol=1e-5)
    seconds = [[timeit.timeit(c.call, number=calls, timer=clock) for c in contenders] for _ in range(rounds)]
    c_time, *onnx_times = np.median(seconds, axis=0) / calls * 1e6
    return row | {"c_us": c_time, "onnxruntime_us": min(onnx_times), "speedup": min(onnx_times) / c_time}


def run(
    *, flags: str = "-O3", rounds: int = 15, calls: int = 2000, out: Path | None = None
) -> list[dict[str, Any]]:
    """Time the C code of the three article nets beside onnxruntime.

    Args:
        flags: For the C compiler, after -std=c99. Try --flags="-O3 -march=native".
        rounds: How many times each side is timed.
        calls: Calls in one round.
        out: A JSON file for the results.
    """
    rows = [measure(name, flags, rounds, calls, time.perf_counter) for name in NETS]
    setting = {"flags": flags, "machine": platform.machine(), "onnxruntime": onnxruntime.__version__}
    print(", ".join(f"{name}: {value}" for name, value in setting.items()))
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.2f}".format))
    if out:
        out.write_text(json.dumps(setting | {"results": rows}, indent=2) + "\n")
    return rows


if __name__ == "__main__":
    tyro.cli(run)
