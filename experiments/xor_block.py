"""The trained XOR net becomes a formula and a block for a simulator, and two signals drive that block."""

import ctypes
import shutil
import subprocess
from pathlib import Path
from typing import Any, Literal

import numpy as np
import sympy

import jaxflux as jf

from . import xor
from .runner import Epochs, Metrics, Report, Seed, experiment, main

Form = Literal["best", "engee", "c", "formula"]

# Engee declares the type and calls the block at each time step. This does the same in plain Julia.
SIMULATOR = """
abstract type AbstractCausalComponent end
include(abspath(ARGS[1]))
const block = Block()
foreach(line -> println(block(parse.(Float64, split(line))...)), eachline())
"""


def signals(steps: int = 4000) -> tuple[np.ndarray, np.ndarray]:
    """Times `(steps,)`, and waves `(steps, 2)` of unrelated periods, which wander over the unit square."""
    t = np.linspace(0, 100, steps)
    return t, (0.5 + 0.5 * np.sin(np.outer(t, [1, np.sqrt(2)]))).astype(np.float32)


def drive_engee(path: Path, t: np.ndarray, x: np.ndarray) -> np.ndarray:
    lines = "".join(f"{time} {x1} {x2}\n" for time, (x1, x2) in zip(t, x.tolist()))
    command = ["julia", "--startup-file=no", "-e", SIMULATOR, str(path.resolve())]
    result = subprocess.run(command, input=lines, stdout=subprocess.PIPE, text=True, check=True)
    return np.array(result.stdout.split(), int)


def drive_c(path: Path, x: np.ndarray) -> np.ndarray:
    net, y = ctypes.CDLL(str(jf.export.compile_c(path))).net, np.empty((len(x), 2), np.float32)
    for inputs, outputs in zip(x, y):
        net(np.ctypeslib.as_ctypes(inputs), np.ctypeslib.as_ctypes(outputs))
    return first_class_wins(y)


def drive_formula(formula: Any, x: np.ndarray) -> np.ndarray:
    return first_class_wins(np.transpose(sympy.lambdify(sympy.symbols("x1 x2"), list(formula))(*x.T)))


def first_class_wins(probabilities: Any) -> np.ndarray:
    return (np.argmax(probabilities, axis=1) == 0).astype(int)


@experiment(agreement=1.0)
def run(report: Report, *, seed: Seed = 0, epochs: Epochs = 5000, form: Form = "best") -> Metrics:
    """Export the XOR net as a formula, an Engee block, C and an FMU, and drive the block with two signals.

    Args:
        form: What to run. The best is the Engee block if Julia is installed, else the C code if a compiler
            is, else the formula.
    """
    has_compiler = jf.export.has_compiler()
    if form == "best":
        form = "engee" if shutil.which("julia") else "c" if has_compiler else "formula"
    elif form == "engee" and not shutil.which("julia"):
        raise FileNotFoundError("the Engee block runs in Julia, which isn't on the path: see julialang.org")

    x, y = xor.sample(np.random.default_rng(seed))
    model = xor.network()
    params = xor.fit(model, x, y, seed=seed, epochs=epochs)[1].params

    formula = jf.export.to_sympy(model, params, x)
    hidden, outputs = jf.export.to_sympy(model, params, x, layered=True)
    for symbol, expression in [*hidden, *zip(("y1", "y2"), outputs)]:
        print(f"{symbol} = {sympy.sstr(rounded(expression))}")
    (report.out / "formula.txt").write_text(
        "".join(f"y{i} = {entry}\n" for i, entry in enumerate(formula, 1))
    )

    block = jf.export.to_engee(model, params, x, report.out / "block.jl", labels=[1, 0])
    source = jf.export.to_c(model, params, x, report.out / "net.c")
    jf.export.to_fmu(
        model, params, x, report.out / "net.fmu", outputs=["p_true", "p_false"], binary=has_compiler
    )
    print(f"\nIn Engee: {jf.export.engee_call(block.name)}")

    t, inputs = signals()
    if form == "engee":
        output = drive_engee(block, t, inputs)
    else:
        output = drive_c(source, inputs) if form == "c" else drive_formula(formula, inputs)

    over_time, over_plane = report.axes("block", 1, 2, size=(12, 4.2), width_ratios=[1.8, 1])
    shown = t <= 20
    over_time.fill_between(t[shown], output[shown], step="mid", color="0.85", label="output")
    over_time.plot(t[shown], inputs[shown], label=["x1", "x2"])
    over_time.set(xlabel="time", title="The signals and the block's output", xlim=(0, 20), ylim=(0, 1.15))
    over_time.legend(loc="upper right", ncols=3, frameon=False)
    jf.plot.points(inputs, output, labels=[1, 0], ax=over_plane).set(title="The block's output")

    return {
        "agreement": np.mean(output == first_class_wins(model(params, inputs))),
        "accuracy": np.mean(output == ((inputs[:, 0] > 0.5) ^ (inputs[:, 1] > 0.5))),
        "form": form,
    }


def rounded(expression: Any) -> Any:
    """Four digits of each weight are enough to read."""
    return expression.xreplace({number: sympy.Float(number, 4) for number in expression.atoms(sympy.Float)})


if __name__ == "__main__":
    main(run)
