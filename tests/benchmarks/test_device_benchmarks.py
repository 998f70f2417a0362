import sys

import pytest
from training_kit import output_of, start_python

from benchmarks import device_report, memory


def test_the_loop_needs_one_more_copy_of_the_parameters_than_a_plain_step():
    found = memory.multiples(512, 16, rows=8)
    assert 3 < found["optax step"] < 3.5 and found["train"] <= 4.5


def test_a_device_holds_and_computes_its_share():
    code = """
    from benchmarks import scaling
    from benchmarks.compiled import mlp
    scaling.JOBS = {
        "microbatch": scaling._training(mlp(64, 1), (64,), 2**17, 2048, microbatch=512),
        "shard_params": scaling._training(mlp(512, 8), (512,), 128, 32, shard_params=True),
    }
    for one in scaling.measure(tuple(scaling.JOBS), (1, 4)):
        print(one["bytes"], one["flops"])
    """
    figures = [
        [*map(float, line.split())]
        for line in output_of(start_python(code, JAX_NUM_CPU_DEVICES="4")).splitlines()
    ]
    assert len(figures) == 4
    for one, four in zip(figures[::2], figures[1::2]):
        assert one[0] / four[0] > 3 and one[1] / four[1] > 3.3


def test_the_report_says_what_passed_what_failed_and_what_was_not_run(tmp_path, monkeypatch):
    parts = {
        "good": ["-c", "import os; print('offline', os.environ['JAXFLUX_OFFLINE'])"],
        "bad": ["-c", "1 / 0"],
        "slow": ["-c", "import time; time.sleep(99)"],
        "later": ["-c", ""],
    }
    monkeypatch.setattr(device_report, "commands", lambda *_: parts)
    monkeypatch.setattr(device_report, "in_new_process", lambda function, _: function())
    with pytest.raises(SystemExit, match="did not pass: bad, slow"):
        device_report.main(("good", "bad", "slow"), 3, tmp_path)
    [text] = (path.read_text() for path in tmp_path.glob("*/report.md"))
    assert text.startswith(f"# {device_report.describe()['card']}\n") and sys.version.split()[0] in text
    for wanted in (
        "good | passed",
        "offline 1",
        "bad | failed",
        "ZeroDivision",
        "slow | ran out",
        "Not run: later",
    ):
        assert wanted in text
