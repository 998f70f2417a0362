"""The code of an Engee Function block: the network in Julia, and a component that calls it."""

import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Tree
from ..paths import PathLike
from .julia import KEYWORDS, Source, port_notes, string_literal
from .names import output_path, write_file
from .ports import Given, Port, code_names, has_several_entries, ports_of
from .tracing.program import Program, total_size
from .tracing.stepping import Step, step_form

# A port of one of these names would hide something that the method uses.
_RESERVED = KEYWORDS | {"c", "t", "net", "net_step", "net_reset", "net_result", "Block", "Real"}

_STATELESS = """\
struct Block <: AbstractCausalComponent end

function (c::Block)(t::Real, {ports})
    return net_result(net(({ports},)))
end
"""

_RECURRENT = """\
# The state moves on when time does, so the solver may call the block again at the same time.
mutable struct Block <: AbstractCausalComponent
    time::Float64
    before::Vector{{{real}}}
    after::Vector{{{real}}}
    Block() = new(-Inf, net_reset(), net_reset())
end

function (c::Block)(t::Real, {ports})
    if t > c.time
        c.before .= c.after
    elseif t < c.time
        net_reset(c.before)
    end
    c.time = t
    c.after .= c.before
    return net_result(net_step(c.after, ({ports},)))
end
"""


def engee_call(path: PathLike, block: str = "model/Engee Function") -> str:
    """The Julia line that, run in Engee, makes the file at `path` the code of the block at the path `block`.

    >>> print(jf.export.engee_call("net.jl", "plant/Classifier"))
    engee.set_param!("plant/Classifier", "StepMethodCode" => read("net.jl", String))
    """
    source = f"read({string_literal(Path(path).as_posix())}, String)"
    return f'engee.set_param!({string_literal(block)}, "StepMethodCode" => {source})'


def _label(label: Any) -> str:
    if isinstance(label, str):
        return string_literal(label)
    if isinstance(label, bool | np.bool_):
        return str(label).lower()
    if isinstance(label, numbers.Integral):
        return str(int(label))
    if isinstance(label, numbers.Real) and np.isfinite(float(label)):
        return repr(float(label))
    raise ValueError(f"a class label must be text, a boolean or a finite number, but one is {label!r}")


def _result(count: int, labels: Sequence[Any] | None, threshold: float) -> str:
    """What the block returns, from the outputs `y`."""
    if labels is None:
        return "Float64(y[1])" if count == 1 else "Tuple(Float64.(y))"
    texts = [_label(label) for label in labels]
    if len(texts) != (classes := max(count, 2)):
        raise ValueError(f"the model has {classes} classes, but there are {len(texts)} labels")
    choice = "argmax(y)" if count > 1 else f"y[1] > {_label(float(threshold))} ? 2 : 1"
    return f"({', '.join(texts)})[{choice}]"


def to_engee(
    model: Any,
    params: Tree,
    example: Any,
    path: PathLike,
    *,
    inputs: Given = None,
    labels: Sequence[Any] | None = None,
    threshold: float = 0.5,
    block: str = "model/Engee Function",
    step: bool | None = None,
) -> Path:
    """Writes the code of an Engee Function block, `(c::Block)(t::Real, x1, x2, ...)`; gives the path.

    Each input value has a port, named by `inputs` or as in the data. The block returns the outputs, a port
    each, or with `labels` the label of the largest. A single output chooses the second of two labels where it
    exceeds `threshold`. A recurrent model takes one time step at each sample time, unless `step=False`, and
    with `step=True` so does a causal convolution or a model of a window of past inputs. The file starts with
    a comment that holds `engee_call` for `block`.

    >>> import tempfile
    >>> model = jf.Chain(jf.Dense(2, 2), jf.softmax)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = f"{folder}/net.jl"
    ...     path = jf.export.to_engee(model, model.init(0), np.zeros((1, 2)), path, labels=[1, 0])
    ...     "function (c::Block)(t::Real, x1, x2)" in path.read_text()
    True
    """
    path = output_path(path, ".jl")
    program = Program(model, params, example)
    stepped = step_form(program, step)
    form = stepped or Step(*program.graph)
    ins, outs = ports_of(program, form, inputs)
    ports = code_names(ins, inputs, "the port name", "the block's code", _RESERVED)
    if labels is not None and has_several_entries(outs):
        raise ValueError("labels= goes by position, but the model gives a dict: let it give one array")
    result = _result(total_size(form.outputs), labels, threshold)
    source = Source("net", program.real)
    (source.add_step if stepped else source.add_whole)(form)
    parts = [
        f"# To make this the code of a block, run in Engee:\n# {engee_call(path.name, block)}\n",
        *port_notes({"input": [Port(name, port.column) for name, port in zip(ports, ins)], "output": outs}),
        source.code(),
        f"net_result(y) = {result}\n",
        (_RECURRENT if stepped else _STATELESS).format(ports=", ".join(ports), real=source.real),
    ]
    return write_file(path, "\n".join(parts))
