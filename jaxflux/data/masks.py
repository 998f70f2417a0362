"""Which steps of a model's output are real, for an input that holds `Padded` sequences."""

from typing import Any

import jax
import numpy as np

from ..arrays import Signature, Tree, signature
from ..descriptions import cached_for_builtins
from ..layers import Layer
from ..layers.facts import Output, inference_of, output_of
from ..layers.padded import Padded, all_padded
from ..traces.formulas import original


def output_masks(model: Layer, params: Tree, x: Any, output: Output) -> list[np.ndarray]:
    """The mask `(N, time)` of each output that has a value for each step of a padded sequence."""
    if not all_padded(output.with_lengths):
        # A function of the user's may have dropped the lengths, and still give an output for each step.
        followed = _followed_inputs(model, signature(params), signature(signature(x).abstract(output.rows)))
        return [np.asarray(all_padded(x)[place].mask) for place in followed]
    graph, shapes = output.graph, output.with_lengths
    if graph is None:
        graph, shapes = inference_of(model, signature(params), signature(signature(x).abstract(output.rows)))
    values, sequences = dict(zip(map(id, jax.tree.leaves(shapes)), graph.outputs)), all_padded(shapes)
    wanted, leaves = [original(values[id(one.lengths)]) for one in sequences], jax.tree.leaves((params, x))
    if output.rows != signature(x).rows and any(value.source for value in wanted):
        return output_masks(model, params, x, output_of(model, signature(params), signature(x)))
    # Only what the lengths depend on is computed, which is nearly always nothing.
    lengths = map(np.asarray, graph._replace(outputs=wanted).run(leaves))
    return [np.arange(one.x.shape[n.ndim]) < n[..., None] for one, n in zip(sequences, lengths)]


@cached_for_builtins
def _followed_inputs(model: Layer, params: Signature, x: Signature) -> list[int]:
    """The padded inputs with which the second axis of some output grows."""
    inputs = x.abstract()
    sequences = all_padded(inputs)
    steps = lambda x: [y.shape[1:2] for y in jax.tree.leaves(output_of(model, params, signature(x)).shapes)]

    def is_followed(chosen: list[Padded]) -> bool:
        longer = lambda a: jax.ShapeDtypeStruct((a.shape[0], a.shape[1] + 1, *a.shape[2:]), a.dtype)
        grown = jax.tree.map(lambda a: longer(a) if any(a is one.x for one in chosen) else a, inputs)
        length = chosen[0].x.shape[1]
        return ((length,), (length + 1,)) in zip(before, steps(grown))

    before, followed = steps(inputs), []
    for place, one in enumerate(sequences):
        # Inputs that the model adds up can grow only together.
        for chosen in [one], [other for other in sequences if other.x.shape[1:2] == one.x.shape[1:2]]:
            try:
                followed += [place] * is_followed(chosen)
                break
            except TypeError, ValueError, IndexError:
                continue
    return followed
