"""`python -m benchmarks.decoding` times `jf.generate` beside running the whole text again for each token."""

import functools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import tyro

import jaxflux as jf

from .blocks import transformer_block
from .measuring import median_seconds, seconds

_VOCABULARY, _HEADS = 256, 4


def recomputed(model: jf.Layer, count: int, params: Any, prompt: jax.Array) -> jax.Array:
    """Greedy text without a cache, as one program. Its shapes are fixed, so each pass is at full length."""

    def extend(position: Any, text: jax.Array) -> jax.Array:
        return text.at[:, position].set(model(params, text[:, :-1])[:, position - 1].argmax(-1))

    start = prompt.shape[1]
    return jax.lax.fori_loop(start, start + count, extend, jnp.pad(prompt, ((0, 0), (0, count))))[:, start:]


def measure(count: int, rows: int, width: int, depth: int) -> dict[str, Any]:
    blocks = transformer_block(width, _HEADS, 0.0) * depth
    model = jf.Chain(
        jf.Embedding(_VOCABULARY, width), jf.add_positions, *blocks, jf.Dense(width, _VOCABULARY)
    )
    params, prompt = model.init(0), np.random.default_rng(0).integers(_VOCABULARY, size=(rows, 1))
    ways = {
        "cached": functools.partial(jf.generate, model, params, prompt, count, temperature=0),
        "recomputed": functools.partial(jax.jit(functools.partial(recomputed, model, count)), params, prompt),
    }
    row: dict[str, Any] = {"tokens": count}
    for name, way in ways.items():
        row |= {f"{name}_cold_s": seconds(way), f"{name}_ms_a_token": 1000 * median_seconds(way) / count}
    # Rounding may tip a near tie, after which the two texts part.
    row["same_tokens"] = float(np.mean(ways["cached"]() == ways["recomputed"]()))
    return row | {"speedup": row["recomputed_ms_a_token"] / row["cached_ms_a_token"]}


def run(
    *,
    tokens: tuple[int, ...] = (64, 256, 1024),
    rows: int = 1,
    width: int = 128,
    depth: int = 4,
    out: Path | None = None,
) -> None:
    """Time greedy decoding of a GPT, with the cache and without.

    Args:
        tokens: The lengths of the texts.
        rows: How many texts are written side by side.
        width: The model's features.
        depth: Its number of transformer blocks.
        out: A JSON file for the results.
    """
    results = [measure(count, rows, width, depth) for count in tokens]
    setting = {"device": jax.devices()[0].device_kind, "rows": rows, "width": width, "depth": depth}
    print(", ".join(f"{name}: {value}" for name, value in setting.items()))
    print(pd.DataFrame(results).to_string(index=False, float_format="{:.2f}".format))
    if out:
        out.write_text(json.dumps(setting | {"results": results}, indent=2) + "\n")


if __name__ == "__main__":
    tyro.cli(run)
