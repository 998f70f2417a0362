"""What mypy and pyright make of the manual and of the API. Each checker runs once, over all files."""

import inspect
import json
import re
import subprocess
import sys

import pytest
from manual import PAGES, ROOT, examples, name

import jaxflux as jf

ON_DEMAND = [module for module in dir(jf) if module not in jf.__all__]
HEADER = ["from typing import Any, reveal_type", "import jaxflux as jf", "a: Any = None"]

# Each expression, and words that its revealed type must hold, in this order.
REVEALED = {
    "jf.Dense(2, 3).init": "seed_or_key example",
    "jf.Dense(2, 3).apply": "params x training bool key",
    "jf.Chain(jf.relu).apply": "params x training bool key",
    "jf.Chain(jf.relu)[1:]": "Chain",
    "jf.Conv((3,), 1, 2, init=jf.kaiming_normal(gain=2))": "Conv",
    "jf.BatchNorm(2, init_scale=jf.ones32, init_bias=jf.zeros32)": "BatchNorm",
    "jf.glorot_uniform(0, (2, 3), gain=2)": "Array",
    "jf.Bidirectional(jf.GRU(2, 3), connection=jf.add)": "Bidirectional",
    "jf.decode(a, a, a, length=3)[1].step(a)": "tuple Decoder",
    "jf.Adam(0.1).beta": "tuple float float",
    "jf.mse": "prediction target weights agg Array",
    "jf.losses.huber_loss": "prediction target delta float Array",
    "jf.export.to_c": "model params Path",
    "jf.datasets.table": "path features target",
    "jf.datasets.mnist": "split Dataset",
    "jf.sklearn.Regressor()": "Regressor",
}
MISTAKES = [
    "jf.Dense(2, 3, inti=jf.ones32)",
    "jf.Dense(2)",
    "jf.Dense(2, '3')",
    "jf.Dense(2, 3, init=0.1)",
    "jf.Dense(2, 3).apply(a, a, trainig=True)",
    "jf.kaiming_normal(gian=2)",
    "jf.Desne",
    "jf.datasets.mnsit",
]


def public_callables():
    """Each with the signature that it has when it runs. JAX answers for its own functions."""
    for prefix, module in [("jf", jf), *((f"jf.{one}", getattr(jf, one)) for one in ON_DEMAND)]:
        for attribute in module.__all__:
            value = getattr(module, attribute)
            is_error = inspect.isclass(value) and issubclass(value, Exception)
            if callable(value) and not is_error and value.__module__.startswith("jaxflux"):
                yield f"{prefix}.{attribute}", inspect.signature(value).parameters.values()


def calls():
    """Calls that give every argument, by position and by keyword; and calls with a keyword too many."""
    right, wrong = [], []
    for function, parameters in public_callables():
        keywords = [f"{p.name}=a" for p in parameters if p.kind is p.KEYWORD_ONLY]
        positional = ["a" for p in parameters if p.kind < p.KEYWORD_ONLY]
        right.append(f"{function}({', '.join(positional + keywords)})")
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):
            wrong.append(f"{function}({', '.join([*positional, *keywords, 'misspelt=a'])})")
        if all(p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters):
            right.append(f"{function}({', '.join(f'{p.name}=a' for p in parameters)})")
    return right, wrong


def run(folder, *arguments):
    result = subprocess.run([sys.executable, "-m", *arguments], cwd=folder, capture_output=True, text=True)
    assert result.returncode in (0, 1) and result.stdout, result.stdout + result.stderr
    return result.stdout


def mypy(folder):
    # With the project's own settings, the cache that `make lint` leaves spares reading the library again.
    for path in folder.iterdir():
        path.write_text("# mypy: allow-untyped-defs, check-untyped-defs\n" + path.read_text("utf-8"), "utf-8")
    for line in run(ROOT, "mypy", "--output", "json", *folder.iterdir()).splitlines():
        found = json.loads(line)
        # Faults inside the library are the business of `make lint`.
        if not (ROOT / found["file"]).is_relative_to(ROOT / "jaxflux"):
            yield found["file"], found["line"] - 2, found["severity"] == "error", found["message"]


def pyright(folder):
    (folder / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    report = json.loads(run(folder, "pyright", "--outputjson", "--pythonpath", sys.executable))
    for found in report["generalDiagnostics"]:
        yield found["file"], found["range"]["start"]["line"], found["severity"] == "error", found["message"]


# One test for each checker, as a fixture would be built again by every worker of a parallel run.
@pytest.mark.parametrize("checker", [mypy, pyright])
def test_a_checker_accepts_the_manual_flags_mistakes_and_shows_signatures(checker, tmp_path):
    right, wrong = calls()
    wrong += MISTAKES
    files = {
        "page_" + re.sub(r"\W", "_", name(page)): "\n".join(examples(page, runnable=False)).splitlines()
        for page in PAGES
    }
    files["calls"] = [*HEADER, *right, *wrong, *(f"reveal_type({code})" for code in REVEALED)]
    for stem, lines in files.items():
        (tmp_path / f"{stem}.py").write_text("\n".join(lines), encoding="utf-8")

    errors, notes = {}, {}
    for path, row, is_error, message in checker(tmp_path):
        stem = (tmp_path / path).stem
        (errors if is_error else notes)[stem, files[stem][row]] = message

    false_alarms = [f"{at}: {message}" for at, message in errors.items() if at[1] not in wrong]
    assert not false_alarms, "\n".join(false_alarms)
    missed = [code for code in wrong if ("calls", code) not in errors]
    assert not missed, "\n".join(missed)
    for code, words in REVEALED.items():
        assert re.search(".*".join(rf"\b{word}\b" for word in words.split()), revealed(notes, code)), code


def revealed(notes, code):
    # pyright repeats the expression before its type.
    return notes["calls", f"reveal_type({code})"].rpartition(' is "')[2]
