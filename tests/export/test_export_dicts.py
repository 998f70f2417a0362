"""The keys of a dict name the ports, and each name is on its own entry."""

import re

import fmpy
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import sympy

import jaxflux as jf

X = {"speed": np.float32([[10]]), "load": np.float32([[1, 2]])}
MODEL = jf.Chain(lambda x: {"slip": x["speed"] - x["load"], "gain": 2 * x["speed"]})
NET = MODEL, ({},), X


def macros(path):
    found = re.findall(r"#define NET_(\w+) (\d+) /\*", path.with_suffix(".h").read_text())
    return {name: int(place) for name, place in found}


def fmu_ports(*net, path, **names):
    path = jf.export.to_fmu(*net, path / "net.fmu", binary=False, **names)
    return [one.name for one in fmpy.read_model_description(str(path)).modelVariables]


def test_keys_name_the_ports_of_each_target(tmp_path):
    session = onnxruntime.InferenceSession(jf.export.to_onnx(*NET, tmp_path / "net.onnx"))
    assert [y.tolist() for y in session.run(["slip", "gain"], X)] == [[[9, 8]], [[20]]]
    places = {"INPUT_LOAD": 0, "INPUT_SPEED": 2, "OUTPUT_GAIN": 0, "OUTPUT_SLIP": 1}
    assert macros(jf.export.to_c(*NET, tmp_path / "net.c")) == places
    julia = jf.export.to_julia(*NET, tmp_path / "net.jl").read_text()
    assert "# Input 1: load, 2 values\n# Input 3: speed\n# Output 1: gain\n" in julia
    assert "(t::Real, load_1, load_2, speed)" in jf.export.to_engee(*NET, tmp_path / "block.jl").read_text()
    renamed = fmu_ports(*NET, path=tmp_path, inputs={"load_2": "tail"})
    assert renamed == ["load_1", "tail", "speed", "gain", "slip_1", "slip_2"]
    speed, first, second = sympy.symbols(names := ["speed", "load_1", "load_2"])
    for given in None, names:
        assert list(jf.export.to_sympy(*NET, inputs=given)) == [2 * speed, speed - first, speed - second]


def test_names_that_might_miss_their_entries_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"are \['load_1', 'load_2', 'speed'\]"):
        jf.export.to_sympy(*NET, inputs=["v", "a", "b"])
    with pytest.raises(ValueError, match="outputs= renames by position"):
        fmu_ports(*NET, path=tmp_path, outputs=["a", "b", "c"])
    with pytest.raises(ValueError, match="renames 'sped'"):
        fmu_ports(*NET, path=tmp_path, inputs={"sped": "v"})
    with pytest.raises(ValueError, match="labels= goes by position"):
        jf.export.to_engee(*NET, tmp_path / "block.jl", labels=[1, 2, 3])


def test_a_key_stays_text_and_clashes_with_nothing(tmp_path):
    x = {"*/ a\n$b": X["speed"], "sub_1": X["speed"] / 10, "y": X["speed"] / 5}
    net = jf.Chain(lambda x: x["*/ a\n$b"] - x["sub_1"] - x["y"]), ({},), x
    header = jf.export.to_c(*net, tmp_path / "net.c").with_suffix(".h").read_text()
    assert "#define NET_INPUT_A_B 0 /* _/ a $b */" in header
    session = onnxruntime.InferenceSession(jf.export.to_onnx(*net, tmp_path / "net.onnx"))
    assert session.run(["y_2"], dict(zip(["*/ a $b", "sub_1", "y"], x.values())))[0].item() == 7
    assert str(jf.export.to_sympy(*net)[0]) == "a_b - sub_1 - y"


def test_a_frame_in_a_dict_has_its_columns_as_ports(tmp_path):
    frame = pd.DataFrame({"v": [1.0, 2.0], "u": [3.0, 5.0]})
    model = jf.Parallel(jf.add, table=jf.Standardise.fit(frame), extra=jf.identity)
    x = {"table": frame[["u", "v"]], "extra": np.ones((2, 1))}
    assert fmu_ports(model, model.init(0), x, path=tmp_path) == ["extra", "v", "u", "y1", "y2"]


def test_a_step_has_places_of_its_own(tmp_path):
    model = jf.Chain(lambda x: jf.vcat(x["b"], x["a"]), jf.RNN(3, 1))
    x = {"b": np.ones((1, 4, 1)), "a": np.ones((1, 4, 2))}
    places = macros(jf.export.to_c(model, model.init(0), x, tmp_path / "net.c"))
    assert places == {"INPUT_A": 0, "INPUT_B": 8, "STEP_INPUT_A": 0, "STEP_INPUT_B": 2}
