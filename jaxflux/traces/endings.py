"""What a model's output is, told from the last operations of its trace: scores, or probabilities."""

import math
from typing import NamedTuple

from .formulas import original
from .graph import Value

# From a matrix product, and so of any size; from a sigmoid; from a softmax; from a log-softmax.
SCORES, PROBABILITIES, DISTRIBUTION, LOG_DISTRIBUTION = "scores", "sigmoid", "softmax", "logsoftmax"

_REARRANGE = ("reshape", "squeeze", "transpose")
_PICK = ("dynamic_slice", "gather", "slice")


class Ending(NamedTuple):
    """`kind` is None where it isn't known. A squashing has the `previous` kind as its input."""

    kind: str | None = None
    previous: str | None = None
    # How many entries a softmax runs over, and whether those are plainly the output's last axis.
    width: int | None = None
    is_last: bool = False

    @property
    def is_squashed(self) -> bool:
        return self.kind in (PROBABILITIES, DISTRIBUTION)


def ending_of(value: Value) -> Ending:
    name, inputs = _made_by(value)
    if name in ("conv_general_dilated", "dot_general"):
        return Ending(SCORES)
    if name in _PICK:
        picked = ending_of(inputs[0])
        return picked._replace(kind=PROBABILITIES) if picked.is_squashed else picked
    if name == "logistic":
        return Ending(PROBABILITIES, ending_of(inputs[0]).kind)
    if name == "div" and (found := _sum_of_exponentials(inputs[1])) and found[0] is _bare(inputs[0]):
        axes = _bare(inputs[1]).source.settings["axes"]  # type: ignore[union-attr]
        is_last = found[0].shape == value.shape and tuple(axes) == (len(value.shape) - 1,)
        return Ending(DISTRIBUTION, *found[1:], is_last)
    if (
        name == "div"
        and len(kinds := {ending_of(one)._replace(is_last=False) for one in _averaged(*inputs)}) == 1
    ):
        # As of an Ensemble: a mean of probabilities is one too.
        return mean if (mean := kinds.pop()).is_squashed else Ending()
    if (
        name == "sub"
        and (log := _made_by(inputs[1]))[0] == "log"
        and (found := _sum_of_exponentials(log[1][0]))
    ):
        return Ending(LOG_DISTRIBUTION, *found[1:])
    # A bias comes second. Adding anything else to scores, as a shortcut does, leaves them scores too.
    return Ending(SCORES) if name == "add" and ending_of(inputs[0]).kind == SCORES else Ending()


def _bare(value: Value) -> Value:
    """`value` before it was rearranged, or had its padding cleared."""
    while source := (value := original(value)).source:
        if source.name == "select_n" and _is_number(source.inputs[1], 0):
            value = source.inputs[2]
        elif source.name in _REARRANGE:
            value = source.inputs[0]
        else:
            break
    return value


def _is_number(value: Value, number: int) -> bool:
    value = original(value)
    return not value.shape and value.constant is not None and bool(value.constant == number)


def _made_by(value: Value) -> tuple[str, list[Value]]:
    source = _bare(value).source
    return (source.name, source.inputs) if source else ("", [])


def _averaged(total: Value, count: Value) -> list[Value]:
    """The arrays of which `total / count` is the mean, if it is one."""
    summing = _bare(total).source
    if not summing or summing.name != "reduce_sum" or not (stack := original(summing.inputs[0]).source):
        return []
    is_stack = stack.name == "stack" and tuple(summing.settings["axes"]) == (stack.settings["axis"],)
    return stack.inputs if is_stack and _is_number(count, len(stack.inputs)) else []


def _sum_of_exponentials(value: Value) -> tuple[Value, str | None, int] | None:
    """For `sum(exp(x - shift))`: the exponentials, the kind of `x`, and how many there are in a sum."""
    total = _bare(value).source
    if not total or total.name != "reduce_sum" or (power := _made_by(total.inputs[0]))[0] != "exp":
        return None
    name, inputs = _made_by(exponent := power[1][0])
    width = math.prod(total.inputs[0].shape[axis] for axis in total.settings["axes"])
    return _bare(total.inputs[0]), ending_of(inputs[0] if name == "sub" else exponent).kind, width
