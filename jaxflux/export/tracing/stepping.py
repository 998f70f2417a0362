"""A recurrent model as a function of one time step, with the state of its loops held by the caller."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph import building as build
from ..graph.nodes import ExportError, Graph, Node, Place, describe, in_order, scan_parts
from .lowering import Lowering, new_input
from .program import BATCH, Program, Trace, first_difference, values_in

# Stepping is checked on sequences of at least this many steps.
_STEPS = 4


@dataclasses.dataclass(frozen=True)
class Step:
    """`(outputs, next_state)` from `(inputs, state)`; `start` holds the constants of the first state."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    state: tuple[Node, ...] = ()
    next_state: tuple[Node, ...] = ()
    start: tuple[Node, ...] = ()


class _OneStep(Lowering):
    """Turns the state of each loop of one step into an input and an output."""

    def __init__(self) -> None:
        super().__init__()
        self.states: list[tuple[Node, Node, Node]] = []

    def loop(
        self, options: Any, fixed: list[Node], state: list[Node], sequences: list[Node], place: Place
    ) -> Sequence[Node]:
        if options["length"] != 1:
            return super().loop(options, fixed, state, sequences, place)
        if any(node.op != "constant" for node in state):
            raise ExportError(f"{describe(place)} starts from a state that depends on the input")
        inputs = list(map(new_input, state))
        entries = [build.reshape(x, x.shape[1:]) for x in sequences]
        outputs = Lowering().run(options["jaxpr"], [*fixed, *inputs, *entries], place)
        self.states += zip(inputs, outputs, state)
        return [*outputs[: len(state)], *(build.reshape(y, (1, *y.shape)) for y in outputs[len(state) :])]


def _recurrences(trace: Trace) -> list[Node]:
    """The loops that carry a state along something that comes from the input."""
    scans = [node for node in in_order(trace.graph.outputs) if node.op == "scan" and node["states"]]
    return [scan for scan in scans if any(x.op != "constant" for x in scan_parts(scan, scan.inputs)[2])]


def step_form(program: Program, wanted: bool | None, *, optional: bool = False) -> Step | None:
    """The step of a recurrent model, and None for any other or where it isn't `wanted`.

    Where stepping would not give the model's answers it raises, or only warns if the step is `optional`
    and was not asked for.
    """
    if wanted and not _recurrences(program.sample):
        raise ExportError("the model has no step form: it has no recurrent layer")
    if wanted is False or not _recurrences(program.sample):
        return None
    try:
        return _derive(program)
    except ExportError as error:
        problem = f"the model has no step form: {error}"
        if wanted or not optional:
            raise ExportError(f"{problem}. With step=False it takes a whole sequence at once") from error
        warnings.warn(f"{problem}. Only whole sequences are exported, as with step=False", stacklevel=3)
        return None


def _derive(program: Program) -> Step:
    layer = describe(_recurrences(program.sample)[0].origin.place)
    if program.is_padded:
        raise ExportError(f"{layer} gets Padded sequences; give a plain array as the example")
    length = max(program.sample_shapes, key=len)[:1]
    # An input with another second axis, such as a context vector, is given anew at each step.
    timed = [shape[:1] == length for shape in program.sample_shapes]

    def shapes(samples: int, steps: int) -> list[tuple[int, ...]]:
        return [
            (samples, steps, *s[1:]) if t else (samples, *s) for s, t in zip(program.sample_shapes, timed)
        ]

    lowering, steps = _OneStep(), max([*length, _STEPS])
    try:
        one, whole = program.trace(shapes(1, 1), lowering), program.trace(shapes(1, steps))
    except ExportError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        where = [note for note in getattr(error, "__notes__", ()) if note.startswith("in the layer")]
        raise ExportError(" ".join([f"it fails on a sequence of another length: {error}", *where])) from error
    if not lowering.states:
        raise ExportError(f"{layer} doesn't take one turn for each entry of the input's second axis")
    step = Step(one.graph.inputs, one.graph.outputs, *zip(*lowering.states))
    for inputs in program.probes(shapes(BATCH, steps)):
        for sample in range(BATCH):
            _compare(step, one, whole, [x[sample : sample + 1] for x in inputs], timed)
    return step


def _compare(step: Step, one: Trace, whole: Trace, inputs: list[np.ndarray], timed: list[bool]) -> None:
    """An output with a time axis must be right at each step, and any other after the last."""
    one = Trace(Graph(step.inputs + step.state, step.outputs + step.next_state), one.layers)
    state, history = [node["value"] for node in step.start], []
    for t in range(inputs[timed.index(True)].shape[1]):
        now = [x[:, t : t + 1] if is_timed else x for x, is_timed in zip(inputs, timed)]
        history.append(values_in(one, now + state))
        state = [history[-1][len(step.outputs) + i] for i in range(len(state))]
    expected = values_in(whole, inputs)
    stepped = {
        key: last if last.size == expected[key].size else np.stack([values[key] for values in history])
        for key, last in history[-1].items()
        if key in expected
    }
    if layer := first_difference(expected, stepped):
        raise ExportError(f"{layer} uses other time steps than the present one")
