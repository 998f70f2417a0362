import json

import pytest

from benchmarks import decoding


def test_both_ways_write_the_same_text(tmp_path):
    decoding.run(tokens=(4,), width=8, depth=1, out=tmp_path / "decoding.json")
    (row,) = json.loads((tmp_path / "decoding.json").read_text())["results"]
    assert row["same_tokens"] == 1
    assert row["speedup"] == pytest.approx(row["recomputed_ms_a_token"] / row["cached_ms_a_token"])
