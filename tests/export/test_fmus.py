"""FMUs as importers meet them: their clock, their slopes, their source and their binaries."""

import ctypes
import json
import os
import subprocess
import zipfile
from pathlib import Path

import fmpy
import jax
import numpy as np
import pandas as pd
import pytest
from exported import SMALL_NETS, STRICT, needs_compiler
from fmpy.fmi1 import FMICallException

import jaxflux as jf

pytestmark = needs_compiler
XOR = SMALL_NETS["xor"]
LAG = (
    jf.RNN(1, 1, jf.identity),
    {"input_weight": np.float32([[0.1]]), "hidden_weight": np.float32([[0.9]]), "bias": np.zeros(1, "f")},
    np.ones((1, 4, 1), "f"),
)


@pytest.fixture(scope="module")
def lag(tmp_path_factory):
    return jf.export.to_fmu(*LAG, tmp_path_factory.mktemp("lag") / "lag.fmu", sample_time=0.1)


def drive(path, steps, signal, start=0.0):
    """The output after each communication step, with the input set at its start."""
    unit = fmpy.instantiate_fmu(
        folder := fmpy.extract(path, path.with_suffix("")),
        fmpy.read_model_description(folder),
        "CoSimulation",
    )
    unit.setupExperiment(startTime=start), unit.enterInitializationMode(), unit.exitInitializationMode()
    outputs, time = [], start
    for size in steps:
        unit.setReal([0], [signal(time - start)]), unit.doStep(time, size)
        outputs += unit.getReal([1])
        time += size
    unit.freeInstance()
    return outputs


@pytest.mark.parametrize("steps", [[0.1] * 10, [0.001] * 1000, [0.5] * 2, [0.03, 0.47, 0.25, 0.25]], ids=len)
@pytest.mark.parametrize("start", [0, 1.7e9])
def test_any_communication_step_gives_the_same_signal(lag, steps, start):
    found = drive(lag, steps, lambda time: 1 + (time > 0.4995), start)[-1]
    assert found == pytest.approx((1 - 0.9**5) * 0.9**5 + 2 * (1 - 0.9**5), rel=1e-6)


def test_inputs_count_only_when_a_period_begins(lag):
    assert drive(lag, [0.05] * 4, lambda time: 1 + 99 * (round(time / 0.05) % 2)) == pytest.approx(
        [0.1, 0.1, 0.1, 0.19]
    )


def test_a_clock_that_can_t_be_kept_is_refused(tmp_path):
    for arguments, options in (XOR.arguments, {}), (LAG, {"step": False}):
        with pytest.raises(ValueError, match="sample_time"):
            jf.export.to_fmu(*arguments, tmp_path / "net.fmu", sample_time=0.1, **options)
    with pytest.warns(UserWarning, match="without sample_time"):
        path = jf.export.to_fmu(*LAG, tmp_path / "net.fmu")
    assert drive(path, [7, 7], lambda _: 1) == pytest.approx([0.1, 0.19])
    with pytest.raises(FMICallException):
        drive(path, [7, 1], lambda _: 1)


def test_a_solver_finds_the_slope_from_a_tiny_difference(tmp_path):
    model, params = jf.Dense(1, 1, jf.tanh), {"weight": np.float32([[0.5]]), "bias": np.zeros(1, "f")}
    path = jf.export.to_fmu(model, params, np.ones((1, 1), "f"), tmp_path / "net.fmu")
    low, high = drive(path, [1, 1], lambda time: 1 + 1e-8 * time)
    assert (high - low) / 1e-8 == pytest.approx(0.5 / np.cosh(0.5) ** 2, rel=1e-5)


def test_the_source_compiles_against_the_standard_s_header(lag, tmp_path):
    source = zipfile.ZipFile(lag).extract("sources/lag.c", tmp_path)
    library = ctypes.CDLL(
        jf.export.compile_c(source, (*STRICT, f"-I{Path(fmpy.__file__).parent / 'c-code'}"))
    )
    library.fmi2GetVersion.restype = ctypes.c_char_p
    assert library.fmi2GetVersion() == b"2.0"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("platform", "suffix", "start"),
    [("win64", "dll", b"MZ"), ("aarch64-darwin", "dylib", b"\xcf\xfa\xed\xfe\x0c")],
)
def test_binaries_for_other_platforms(platform, suffix, start, tmp_path):
    if platform == "win64" and "JAXFLUX_WINDOWS" not in os.environ:
        pytest.skip("Zig first builds Windows' C library, which takes two minutes: set JAXFLUX_WINDOWS=1")
    path = jf.export.to_fmu(*XOR.arguments, tmp_path / "net.fmu", platforms=[platform])
    library = zipfile.ZipFile(path).read(f"binaries/{platform}/net.{suffix}")
    assert library.startswith(start) and b"fmi2DoStep\0" in library and b"net_fmi2" not in library


IN_PYFMI = """
import json, sys, pyfmi
found = []
for path, kind, ports in json.loads(sys.argv[1]):
    unit = pyfmi.load_fmu(path, kind=kind)
    unit.set(list(ports), list(ports.values()))
    found.append(unit.simulate(final_time=1, options={"ncp": 40})["y1"][-1])
print(json.dumps(found))
"""


@pytest.mark.skipif("JAXFLUX_PYFMI" not in os.environ, reason="set JAXFLUX_PYFMI to a Python that has PyFMI")
def test_pyfmi_simulates_both_interfaces(lag, tmp_path):
    net, ports = (
        str(jf.export.to_fmu(*XOR.arguments, tmp_path / "net.fmu")),
        dict(zip(["x1", "x2"], XOR.x[0].tolist())),
    )
    jobs = [(net, "ME", ports), (net, "CS", ports), (str(lag), "CS", {"x1": 1})]
    command = [os.environ["JAXFLUX_PYFMI"], "-c", IN_PYFMI, json.dumps(jobs)]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    expected = [float(jax.device_get(XOR.outputs[0])[0, 0])] * 2 + [1 - 0.9**10]
    assert json.loads(printed.splitlines()[-1]) == pytest.approx(expected, rel=1e-5)


def test_a_spread_keeps_the_target_s_name_and_names_can_t_reorder(tmp_path):
    x = pd.DataFrame({"p (bar)": np.arange(9.0), "T (K)": 1.0})
    y = pd.DataFrame({"head (m)": np.arange(9.0)})
    runs = jf.train_many(jf.Dense(2, 1), jf.mse, (x, y), jf.Adam(), seeds=2, epochs=3)
    path = jf.export.to_fmu(*runs.as_one(spread=True), x[:1], tmp_path / "m.fmu", binary=False)
    ports = [(port.name, port.unit) for port in fmpy.read_model_description(path).modelVariables]
    assert ports == [("p", "bar"), ("T", "K"), ("head", "m"), ("head spread", "m")]
    with pytest.raises(ValueError, match="can't reorder"):
        jf.export.to_fmu(runs.model, runs, x[:1], path, inputs=["T", "p"])


def test_a_port_takes_a_category_that_is_a_fraction(tmp_path):
    encode = jf.Encode.fit(pd.DataFrame({"k": pd.Categorical([0.1, 0.7, 1.0])}))
    path = jf.export.to_fmu(encode, {}, np.float32([[0.1]]), tmp_path / "m.fmu")
    result = fmpy.simulate_fmu(path, stop_time=1, start_values={"k": 0.7})
    assert list(result[-1])[1:] == [0, 1, 0]
