import json

import pytest
from exported import needs_compiler

from benchmarks import export


@needs_compiler
def test_the_benchmark_reports_each_net(tmp_path):
    export.run(rounds=1, calls=5, out=tmp_path / "export.json")
    rows = json.loads((tmp_path / "export.json").read_text())["results"]
    assert [row["net"] for row in rows] == ["xor", "mnist_mlp", "mnist_cnn"]
    for row in rows:
        assert row["c_us"] > 0 and row["speedup"] == pytest.approx(row["onnxruntime_us"] / row["c_us"])
