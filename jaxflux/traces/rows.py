"""The proof that a function treats each row of a batch by itself, so that the batch may be cut.

The function is traced for the whole batch and for a part. The two traces must be the same but for the
number of rows, which also shows the axis on which each array holds them. Then each operation must be one
that doesn't reach along that axis. No value is looked at, so the proof holds for all data.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from .graph import Graph, Operation, Value, digest, graph_of, inner_programs, plain_settings

# Scopes that layers open. The first marks a layer that has declared its rows apart, which covers what the
# proof has no rule for. The second marks statistics of the batch, which `microbatch=` takes by slice.
ROWS_APART, BATCH_STATISTICS = "rows_apart", "batch_statistics"

# How a function can stand in the way: it makes one value of several rows, it treats rows by their place or
# their number, it draws random numbers for them, it acts on the world, or there is no rule for what it does.
COMBINES, ORDERS, DRAWS, ACTS, UNKNOWN = "combines", "orders", "draws", "acts", "unknown"

# These make each value of the output from the values at the same place in the inputs.
ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp complex
    conj convert_element_type copy cos cosh digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt
    igamma igammac imag integer_pow is_finite le le_to lgamma log log1p log2 logistic lt lt_to max min mul
    name ne neg nextafter not one_minus_square or polygamma pow real reduce_precision rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor
""".split()  # noqa: SIM905
REDUCTIONS = ("reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum")
# If rows come out of these, each comes from the same row of the inputs.
_LOCAL = (
    *ELEMENTWISE,
    *REDUCTIONS,
    *("argmax", "argmin", "bitcast_convert_type", "broadcast_in_dim", "dot_general", "optimization_barrier"),
    *("squeeze", "stack", "transpose", "unstack"),
)
_LOOPS = ("cond", "scan", "while")
# These settings repeat the shapes, which are compared anyway.
SHAPES = ("shape", "new_sizes", "limit_indices", "slice_sizes")
# A mean of what these make of their operands is what they make of the operands' means.
_LINEAR = ("broadcast_in_dim", "convert_element_type", "neg", "reduce_sum", "reshape", "squeeze")
_SUM, _COUNT, _MEAN = "sum", "count", "mean"


class Obstacle(NamedTuple):
    kind: str
    scopes: tuple[str, ...] = ()

    def counts(self, microbatch: bool) -> bool:
        """Slices that `microbatch=` asks for draw their own numbers, and have their own statistics."""
        if microbatch and (self.kind in (DRAWS, ACTS) or BATCH_STATISTICS in self.scopes):
            return False
        return not (self.kind == UNKNOWN and ROWS_APART in self.scopes)


class _Pair(NamedTuple):
    """One value in the two traces. `axis` holds the rows, or is None."""

    whole: Value
    part: Value
    axis: int | None

    @property
    def length(self) -> int | None:
        return None if self.axis is None else self.whole.shape[self.axis]


def obstacles(whole: Graph, part: Graph, rows: tuple[int, int]) -> Iterator[Obstacle]:
    """What keeps a function, traced for these two numbers of rows, from being computed in parts."""
    proof = _Proof(*rows, sums=False)
    return proof.follow(whole, part)


def is_mean_over_rows(whole: Graph, part: Graph, rows: tuple[int, int], microbatch: bool = False) -> bool:
    """Whether the function's value on a batch is the mean of its values on parts, weighted by their rows."""
    proof = _Proof(*rows, sums=True)
    found = (one for one in proof.follow(whole, part) if not microbatch or one.counts(microbatch))
    return not any(found) and all(proof.totals.get(y) == _MEAN for y in whole.outputs)


def obstacle_in(whole: Operation, part: Operation, rows: tuple[int, int]) -> str | None:
    """How one operation stands in the way, if its operands correspond. A loop's body isn't looked at."""
    return _Proof(*rows, sums=False)._obstacle(whole, part, None)


class _Proof:
    def __init__(self, whole: int, part: int, sums: bool) -> None:
        self._rows, self._sums = (whole, part), sums
        # The values that are a sum over the rows, a multiple of their number, or the one over the other.
        self.totals: dict[Value, str] = {}

    def follow(self, whole: Graph, part: Graph) -> Iterator[Obstacle]:
        # An operation without outputs, such as a print, would act once for each part.
        yield from (Obstacle(ACTS, one.scopes) for one in whole.operations if not one.outputs)
        operations = [graph.needed_for(graph.outputs) for graph in (whole, part)]
        if [one.name for one in operations[0]] != [other.name for other in operations[1]]:
            yield Obstacle(ORDERS)
            return
        twins = dict(zip(whole.inputs, part.inputs))
        for one, other in zip(*operations):
            if kind := self._obstacle(one, other, twins):
                yield Obstacle(kind, one.scopes)
            elif one.name in _LOOPS:
                for inner in zip(inner_programs(one), inner_programs(other)):
                    yield from _Proof(*self._rows, sums=False).follow(
                        *(graph_of(p, one.scopes) for p in inner)
                    )
            twins.update(zip(one.outputs, other.outputs))
        if not self._pairs(whole.outputs, part.outputs, twins) and whole.outputs:
            yield Obstacle(ORDERS)

    def _pairs(self, whole: list[Value], part: list[Value], twins: Any = None) -> list[_Pair]:
        """The values side by side; none if they don't correspond."""
        pairs = []
        for one, other in zip(whole, part):
            axes = [axis for axis, sizes in enumerate(zip(one.shape, other.shape)) if sizes[0] != sizes[1]]
            if len(one.shape) != len(other.shape) or len(axes) > 1:
                return []
            if axes and not (self._in_step(one.shape[axes[0]], other.shape[axes[0]])):
                return []
            if axes and one.shape[axes[0]] % self._rows[0]:
                return []
            pairs.append(pair := _Pair(one, other, axes[0] if axes else None))
            is_known = twins is None or twins.get(one) is other or 0 in one.shape
            if not (is_known or self._same_constant(pair)):
                return []
        return pairs if len(whole) == len(part) else []

    def _in_step(self, whole: Any, part: Any) -> bool:
        return whole * self._rows[1] == part * self._rows[0]

    def _same_constant(self, pair: _Pair) -> bool:
        one, other = pair.whole.constant, pair.part.constant
        if one is None or other is None or isinstance(one, jax.core.Tracer) or one is other:
            return one is other is not None
        if pair.axis is not None:
            first = np.take(one, [0], pair.axis)
            return bool(np.all(np.asarray(one) == first) and np.all(np.asarray(other) == first))
        if digest(one) == digest(other):
            return True
        if self._sums and not np.ndim(one) and self._in_step(float(one), float(other)):
            self.totals[pair.whole] = _COUNT
            return True
        return False

    def _obstacle(self, one: Operation, other: Operation, twins: dict[Value, Value] | None) -> str | None:
        if self._sums and BATCH_STATISTICS in one.scopes:
            return COMBINES
        inputs, outputs = (
            self._pairs(one.inputs, other.inputs, twins),
            self._pairs(one.outputs, other.outputs),
        )
        if plain_settings(one, SHAPES) != plain_settings(other, SHAPES):
            return ORDERS
        if len(inputs) < len(one.inputs):
            # A constant follows the number of rows, if only to wrap a negative index round.
            return UNKNOWN
        if len(outputs) < len(one.outputs):
            return COMBINES
        takes_rows, gives_rows = ([pair.axis is not None for pair in pairs] for pairs in (inputs, outputs))
        if not self.totals.keys().isdisjoint(one.inputs):
            return COMBINES if any(gives_rows) else self._follow_total(one)
        if one.name == "custom_lin" and not any(takes_rows):
            # A user's rule for a weight's gradient needn't be linear, so it must get the whole batch's.
            return COMBINES
        if one.name in _LOOPS or not (any(takes_rows) or any(gives_rows)):
            return None
        if one.name == "random_bits":
            return DRAWS
        if one.name == "iota":
            return UNKNOWN if one.settings["dimension"] == outputs[0].axis else None
        if one.name not in _LOCAL and one.name not in _RULES:
            return UNKNOWN
        if not all(gives_rows):
            if self._sums and one.name == "reduce_sum":
                self.totals[one.outputs[0]] = _SUM
                return None
            return COMBINES
        if one.name in _LOCAL:
            return None
        if _RULES[one.name](one.settings, inputs, outputs[0]):
            return None
        return UNKNOWN if one.name.startswith(("gather", "scatter", "reshape")) else ORDERS

    def _follow_total(self, operation: Operation) -> str | None:
        name, kinds = operation.name, [self.totals.get(value) for value in operation.inputs]
        if name in _LINEAR or (name in ("mul", "div") and kinds[1] is None):
            kind = kinds[0]
        elif name == "mul" and kinds[0] is None:
            kind = kinds[1]
        elif name == "div" and kinds == [_SUM, _COUNT]:
            kind = _MEAN
        elif name in ("add", "sub") and (kinds[0] == kinds[1] or set(kinds) == {_MEAN, None}):
            kind = kinds[0] or kinds[1]
        else:
            return COMBINES
        if not kind or np.dtype(operation.outputs[0].aval.dtype).kind != "f":
            return COMBINES
        self.totals[operation.outputs[0]] = kind
        return None


# A rule tells from an operation's settings, inputs and first output whether it keeps the rows apart.
Rule = Callable[[dict[str, Any], list[_Pair], _Pair], bool]


def _same_rows(inputs: Iterable[_Pair], y: _Pair) -> bool:
    return all(x.axis is not None and x.length == y.length for x in inputs if 0 not in x.whole.shape)


def _along(name: str) -> Rule:
    """For an operation that reaches along the axes in this setting alone."""
    return lambda settings, inputs, y: y.axis not in np.ravel(settings[name]) and _same_rows(inputs, y)


def _reshape(settings: dict[str, Any], inputs: list[_Pair], y: _Pair) -> bool:
    # Rows may merge with the axes after them, as each row then stays one block.
    before = lambda pair: math.prod(pair.whole.shape[: pair.axis])
    return settings["dimensions"] is None and before(inputs[0]) == before(y)


def _window(settings: dict[str, Any], inputs: list[_Pair], y: _Pair) -> bool:
    at = lambda name: settings[name][y.axis]
    return (
        at("window_dimensions") == at("base_dilation") == 1
        and not any(at("padding"))
        and _same_rows(inputs, y)
    )


def _convolution(settings: dict[str, Any], inputs: list[_Pair], y: _Pair) -> bool:
    batch = settings["dimension_numbers"].lhs_spec[0]
    return (inputs[0].axis, inputs[1].axis, settings["batch_group_count"]) == (batch, None, 1)


def _gather(settings: dict[str, Any], inputs: list[_Pair], y: _Pair) -> bool:
    source, axes = inputs[0], settings["dimension_numbers"]
    if source.axis is None:
        return y.axis not in axes.offset_dims
    return source.axis in axes.operand_batching_dims or settings["slice_sizes"][source.axis] == source.length


def _scatter(settings: dict[str, Any], inputs: list[_Pair], y: _Pair) -> bool:
    axes = settings["dimension_numbers"]
    return y.axis not in (*axes.scatter_dims_to_operand_dims, *axes.inserted_window_dims) and _same_rows(
        inputs[2:], y
    )


_RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "split", "top_k"), _along("axis")
    ),
    "concatenate": lambda _, inputs, y: _same_rows(inputs, y),
    "sort": _along("dimension"),
    **dict.fromkeys(("reduce_window_max", "reduce_window_min", "reduce_window_sum"), _window),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul"), _scatter),
    **dict.fromkeys(("slice", "dynamic_slice", "tile"), lambda _, inputs, y: _same_rows(inputs[:1], y)),
    "conv_general_dilated": _convolution,
    "dynamic_update_slice": lambda _, inputs, y: _same_rows(inputs[:2], y),
    "fft": lambda settings, inputs, y: y.axis < len(y.whole.shape) - len(settings["fft_lengths"]),  # type: ignore[operator]
    "gather": _gather,
    "pad": lambda settings, inputs, y: not any(settings["padding_config"][y.axis]),
    "reshape": _reshape,
    "rev": _along("dimensions"),
    "select_and_gather_add": _window,
}
