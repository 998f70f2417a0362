"""A model of sequences as a function of one time step, with what it remembers held by the caller."""

import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from ...traces.graph import CALLS
from ..graph import building as build
from ..graph.nodes import ExportError, Graph, Node, Origin, Place, describe, in_order, scan_parts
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
    """Turns the state of each loop of one step, and the padding before that step, into inputs and outputs."""

    def __init__(self) -> None:
        super().__init__()
        self.states: list[tuple[Node, Node, Node]] = []
        self._seen: set[Node] = set()

    def _lower(self, equation: JaxprEqn, operands: list[Any], origin: Origin) -> Sequence[Any]:
        outputs = super()._lower(equation, operands, origin)
        if equation.primitive.name in CALLS:
            return outputs
        new = [y for y in outputs if isinstance(y, Node)]
        return [self._remembering(y, set(operands)) if y in new else y for y in outputs]

    def _remembering(self, node: Node, operands: set[Any]) -> Node:
        """The node that one operation has made from its `operands`, with past steps for their padding."""
        if node in operands or node in self._seen or not node.inputs or node.op in ("scan", "result"):
            return node
        inputs = tuple(self._remembering(x, operands) for x in node.inputs)
        if _pads_the_past(node) and inputs[0].shape[1] == 1:
            start = build.constant(np.full((1, node.shape[1] - 1, *node.shape[2:]), node["fill"]), node.kind)
            node = build.concatenate([past := new_input(start), inputs[0]], 1)
            self.states.append((past, build.cut(node, {1: range(1, node.shape[1])}), start))
        elif inputs != node.inputs:
            node = dataclasses.replace(node, inputs=inputs)
        self._seen.add(node)
        return node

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


def _pads_the_past(node: Node) -> bool:
    if node.op != "pad" or node.ndim != 3 or node.shape[0] != 1:
        return False
    batch, (before, after), features = node["widths"]
    return before > 0 and not any((*batch, after, *features))


def _paddings(trace: Trace) -> list[Node]:
    return list(filter(_pads_the_past, in_order(trace.graph.outputs)))


def step_form(
    program: Program, wanted: bool | None, asked_by: str = "step", *, optional: bool = False
) -> Step | None:
    """The step of a recurrent model, or if it is `wanted`, of any model of sequences. Else None.

    Where stepping would not give the model's answers it raises, or only warns if the step is `optional`
    and was not asked for.
    """
    if wanted is False:
        return None
    if not _recurrences(program.sample):
        if (wanted or optional) and _paddings(program.sample):
            with contextlib.suppress(ExportError):
                return _derive(program)
        return _over_a_window(program, asked_by) if wanted else None
    try:
        return _derive(program)
    except ExportError as error:
        problem = f"the model has no step form: {error}"
        if wanted or not optional:
            raise ExportError(f"{problem}. With step=False it takes a whole sequence at once") from error
        warnings.warn(f"{problem}. Only whole sequences are exported, as with step=False", stacklevel=3)
        return None


def _over_a_window(program: Program, asked_by: str) -> Step:
    """The whole model on the latest inputs. Until there are enough, the first stands for those before it."""
    (window, *others), outputs = program.graph
    if others or window.ndim < 3 or window.shape[1] < 2 or window.kind != "float":
        raise ExportError(
            f"the model has no step form, which {asked_by}= asks for: it has no recurrent layer, and its "
            "input is no window of past steps, (batch, time, features)"
        )
    now = Node("input", (), (1, 1, *window.shape[2:]), "float")
    start = build.constant(np.zeros((1, window.shape[1] - 1, *window.shape[2:]))), build.constant(0.0)
    past, has_begun = state = tuple(map(new_input, start))
    before = build.apply("select", build.apply("lt", 0, has_begun), past, build.broadcast(now, past.shape))
    copies = {window: (latest := build.concatenate([before, now], 1))}
    for node in in_order(outputs):
        if node is not window:
            copies[node] = dataclasses.replace(node, inputs=tuple(copies[x] for x in node.inputs))
    following = build.cut(latest, {1: range(1, window.shape[1])}), build.constant(1.0)
    return Step((now,), tuple(copies[y] for y in outputs), state, following, start)


def _derive(program: Program) -> Step:
    layer = describe((_recurrences(program.sample) or _paddings(program.sample))[0].origin.place)
    if program.is_padded:
        raise ExportError(f"{layer} gets Padded sequences; give a plain array as the example")
    length = max(program.sample_shapes, key=len)[:1]
    # An input with another second axis, such as a context vector, is given anew at each step.
    timed = [shape[:1] == length for shape in program.sample_shapes]

    def shapes(samples: int, steps: int) -> list[tuple[int, ...]]:
        return [
            (samples, steps, *s[1:]) if t else (samples, *s) for s, t in zip(program.sample_shapes, timed)
        ]

    reach = sum(node["widths"][1][0] for node in _paddings(program.sample))
    lowering, steps = _OneStep(), max([*length, _STEPS + reach])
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
