"""Attention, for sequences of shape `(batch, time, heads, size)`.

A bias and a boolean mask have the axes of the weights, `(batch, heads, queries, keys)`, or 1 for any of them.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .choice import ONE_KERNEL, target_for, tuned_for_cpu
from .cpu.attention import Attention, AttentionGradient
from .cpu.calls import Shape, Target
from .dense import einsum
from .layout import spread_over
from .operation import Arrays, Operation, WithGradient
from .rows import of_one_row, target_for_rows

# The kernel's vectors run along the queries.
_FEWEST_QUERIES = 8


def attention_weights(q: jax.Array, k: jax.Array, bias: Any, mask: Any, is_causal: bool) -> jax.Array:
    """`softmax(q @ k.T / sqrt(size) + bias)` over the keys that a query may see; zeros if there are none."""
    logits = _masked(einsum("nqhd,nkhd->nhqk", q / math.sqrt(q.shape[-1]), k), bias, mask, is_causal)
    target = target_for_rows(logits, is_whole=True)
    return of_one_row(target, _softmax, is_whole=True)(logits)[0] if target else _softmax(logits)


def weigh_values(weights: jax.Array, v: jax.Array) -> jax.Array:
    return einsum("nhqk,nkhd->nqhd", weights, v)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, mask: Any, is_causal: bool) -> jax.Array | None:
    """The weighted values, without ever holding all the weights; None where there is no kernel for it."""
    target = target_for(q, k, v)
    if target is None or q.shape[1] < _FEWEST_QUERIES or q.size * k.shape[1] <= ONE_KERNEL:
        return None
    return _Attend(target, is_causal)(q, k, v, *([] if mask is None else [jnp.float32(mask)]))[0]


def _masked(logits: jax.Array, bias: Any, mask: Any, is_causal: bool) -> jax.Array:
    if bias is not None:
        logits += bias.astype(logits.dtype)
    for allowed in mask, jnp.tri(logits.shape[-1], dtype=bool) if is_causal else None:
        if allowed is not None:
            logits = jnp.where(jnp.broadcast_to(allowed, logits.shape), logits, -jnp.inf)
    return logits


def _softmax(logits: jax.Array) -> jax.Array:
    spread = lambda reduced: spread_over(reduced, (logits.ndim - 1,), logits.shape)
    shares = jnp.exp(
        logits - spread(jax.lax.stop_gradient(logits).max(-1, initial=jnp.finfo(logits.dtype).min))
    )
    total = shares.sum(-1)
    return shares * spread(1 / jnp.where(total == 0, 1.0, total))


@dataclasses.dataclass(frozen=True)
class _Attend(WithGradient):
    """From `(q, k, v, *mask)`, where the mask is 1 or 0, to the output."""

    is_causal: bool

    def shapes(self, *shapes: Shape) -> list[Shape]:
        return [(*shapes[0][:3], shapes[2][3])]

    def plain(self, *arrays: Any) -> Arrays:
        q, k, v, *mask = arrays
        with tuned_for_cpu(False):
            return [
                weigh_values(attention_weights(q, k, None, mask[0] > 0 if mask else None, self.is_causal), v)
            ]

    def native(self, target: Target, *arrays: Any) -> Arrays:
        return Attention.run(target, arrays[:3], arrays[3:], self.is_causal)

    def gradients(
        self, inputs: Arrays, outputs: Arrays, cotangents: Arrays, wanted: Sequence[bool]
    ) -> Arrays:
        return [*_Back(self.target, self)(*cotangents, *inputs), None]


@dataclasses.dataclass(frozen=True)
class _Back(Operation):
    """From the output's gradient and the inputs, to the gradients of `q`, `k` and `v`."""

    forward: _Attend

    def shapes(self, *shapes: Shape) -> list[Shape]:
        return list(shapes[1:4])

    def plain(self, *arrays: Any) -> Arrays:
        return jax.vjp(lambda *qkv: self.forward.plain(*qkv, *arrays[4:]), *arrays[1:4])[1]([arrays[0]])

    def native(self, target: Target, *arrays: Any) -> Arrays:
        return AttentionGradient.run(target, [*arrays[1:4], arrays[0]], arrays[4:], self.forward.is_causal)
