"""Reads the cases in flux_reference/, which were computed with Flux.jl."""

import functools
import json
from pathlib import Path

import numpy as np


def decode(node):
    """JSON to NumPy arrays with Julia's axes. Integer arrays are still 1-based."""
    if isinstance(node, dict) and node.keys() == {"shape", "data"}:
        kinds = {type(value) for value in node["data"]}
        dtype = bool if kinds == {bool} else np.int32 if kinds == {int} else np.float32
        return np.array(node["data"], dtype=dtype).reshape(node["shape"], order="F")
    if isinstance(node, dict):
        return {name: decode(value) for name, value in node.items()}
    return [decode(value) for value in node] if isinstance(node, list) else node


@functools.cache
def cases(family):
    """The cases of "layers", "losses", "activations", "optimisers" or "training", by name."""
    text = (Path(__file__).parent / "flux_reference" / f"{family}.json").read_text(encoding="utf-8")
    return {case["name"]: decode(case) for case in json.loads(text)}
