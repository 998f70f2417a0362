import zipfile

import pytest
from exported import needs_compiler, needs_julia

from experiments import xor_block


@pytest.mark.parametrize(
    "form", [pytest.param("engee", marks=needs_julia), pytest.param("c", marks=needs_compiler)]
)
def test_the_block_agrees_with_the_model(form, tmp_path, capsys):
    metrics = xor_block.run(epochs=500, form=form, out=tmp_path)
    assert (metrics["agreement"], metrics["form"]) == (1.0, form) and metrics["accuracy"] > 0.85
    assert "h1 = " in capsys.readouterr().out
    written = {path.name for path in tmp_path.iterdir()}
    assert written >= {"formula.txt", "block.jl", "net.c", "net.h", "net.fmu", "block.png"}


def test_without_julia_or_a_compiler_the_formula_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    metrics = xor_block.run(epochs=500, out=tmp_path)
    assert (metrics["agreement"], metrics["form"]) == (1.0, "formula")
    assert zipfile.Path(tmp_path / "net.fmu", "sources/net.c").exists()
    with pytest.raises(FileNotFoundError, match="Julia"):
        xor_block.run(form="engee", out=tmp_path)
