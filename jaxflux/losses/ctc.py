"""Connectionist temporal classification."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from ..arrays import as_array
from .terms import Aggregate, aggregate, aligned_weights, as_floats, nan_unless, require, shielded
from .traits import LOGITS, SEQUENCES, declares

__all__ = ["ctc_loss"]

_PADDING = -1
# Stands for the logarithm of 0, which optax would multiply by 0.
_NEVER = -1e30


def are_labels(values: Any, blank: int) -> Any:
    """For each entry of the targets: whether it is a class, or padding after the last."""
    after_end = (values == _PADDING).cumsum(-1) > 0
    return (values == _PADDING) | ((values >= 0) & (values < blank) & (values % 1 == 0) & ~after_end)


def frames_needed(labels: Any) -> Any:
    """A repeated class needs a blank frame between its two occurrences."""
    used = labels != _PADDING
    return used.sum(-1) + (used[..., 1:] & (labels[..., 1:] == labels[..., :-1])).sum(-1)


@declares(LOGITS, SEQUENCES)
def ctc_loss(
    prediction: Any, target: Any, *, weights: Any = None, agg: Aggregate = jnp.mean, lengths: Any = None
) -> jax.Array:
    """`agg(-log P(target))`, where `P` sums over every alignment of the target with the frames.

    The prediction is logits `(..., time, classes)`, whose last class is the blank. The target is integer
    classes `(..., length)`, with -1 after the end of a short one. `lengths` `(...)` counts the frames that
    are real. A target that needs more frames than there are has an infinite loss.

    >>> print(f"{jf.ctc_loss(np.zeros((2, 2)), [0]):.4f}")  # 3 of the 4 paths spell the target
    0.2877
    """
    logits, labels = as_floats(prediction), as_array(target)
    batch = logits.shape[:-2]
    if logits.ndim < 2 or not labels.ndim or labels.shape[:-1] != batch:
        raise ValueError(
            "ctc_loss takes logits (..., time, classes) and integer classes (..., length), "
            f"but got the shapes {logits.shape} and {labels.shape}"
        )
    time, blank = logits.shape[-2], logits.shape[-1] - 1
    frames = jnp.full(batch, time) if lengths is None else as_array(lengths)
    if frames.shape != batch:
        raise ValueError(f"ctc_loss: lengths must have the shape {batch}, but has {frames.shape}")
    weights = aligned_weights(weights, batch)

    def is_label(values: Any) -> Any:
        return are_labels(values, blank)

    def is_length(values: Any) -> Any:
        return (values >= 0) & (values <= time)

    rule = f"ctc_loss: a target is classes below the blank, {blank}, and then any -1s, but this one has {{}}"
    require(is_label, labels, None if weights is None else weights[..., None], rule)
    require(is_length, frames, weights, f"ctc_loss: there are {time} frames, but lengths has {{}}")
    labels, frames = jnp.asarray(labels), jnp.asarray(frames)
    logits = shielded(logits, None if weights is None else weights[..., None, None])
    losses = _losses(logits, labels.astype(jnp.int32), frames)
    return aggregate(nan_unless(is_label(labels).all(-1) & is_length(frames), losses, weights), weights, agg)


@jax.jit
def _losses(logits: jax.Array, labels: jax.Array, frames: jax.Array) -> jax.Array:
    batch, (time, classes) = frames.shape, logits.shape[-2:]
    logits, frames = logits.reshape(-1, time, classes), frames.reshape(-1)
    # One more place of padding lets a target be empty.
    labels = jnp.pad(
        labels.reshape(frames.shape[0], labels.shape[-1]), ((0, 0), (0, 1)), constant_values=_PADDING
    )
    idle, unused = jnp.arange(time)[None] >= frames[:, None], labels == _PADDING
    with jax.default_matmul_precision("highest"):
        losses = optax.losses.ctc_loss(
            jnp.where(idle[..., None], 0, jnp.maximum(logits, _NEVER)),
            idle.astype(logits.dtype),
            labels,
            unused.astype(logits.dtype),
            blank_id=classes - 1,
            log_epsilon=_NEVER,
        )
    return jnp.where((frames_needed(labels) <= frames) & (losses < -_NEVER / 2), losses, jnp.inf).reshape(
        batch
    )
