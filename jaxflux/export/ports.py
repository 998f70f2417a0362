"""A block's inputs and outputs, with the names, units and ranges that the model or its run knows."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..columns.records import Column
from ..layers import Ensemble
from .names import check_distinct, port_names, printable
from .tracing.program import Program, total_size
from .tracing.stepping import Step


class Port(NamedTuple):
    name: str
    column: Column

    @property
    def note(self) -> str:
        """What a user must know to connect it."""
        column = self.column
        if column.categories is not None:
            codes = [f"{code:g} for {one}" for code, one in zip(column.codes, column.categories)]
            others = f"{column.other_code:g} for any other" if codes else "not used"
            return ", ".join(codes + [others] * column.has_others)
        known = column.low is not None and column.high is not None
        notes = [f"in {column.unit}"] if column.unit else []
        return ", ".join(notes + [f"trained from {column.low:.7g} to {column.high:.7g}"] if known else notes)

    @property
    def caption(self) -> str:
        """Its name and its note, on one line."""
        return printable(", ".join(filter(None, (self.name, self.note))))


def ports_of(
    program: Program,
    form: Step,
    inputs: Sequence[str] | None = None,
    outputs: Sequence[str] | None = None,
    reserved: Collection[str] = (),
) -> tuple[list[Port], list[Port]]:
    """Named as given, or else as in the data, or else `x1`, `x2`, ... and `y1`, `y2`, ..."""
    names, taken = program.names, {*(inputs or ()), *(outputs or ()), *reserved}
    classes = tuple(Column(str(one)) for one in names.classes)
    count = total_size(form.outputs)
    has_spread = isinstance(program.model, Ensemble) and program.model.spread
    results = classes if len(classes) * (1 + has_spread) == count else names.outputs
    if has_spread:
        results += tuple(Column(c.name and f"{c.label} spread", c.unit) for c in results)

    def ports(
        given: Sequence[str] | None, columns: Sequence[Column], count: int, role: str, letter: str
    ) -> list[Port]:
        columns = columns if len(columns) == count else [Column()] * count
        chosen = port_names(given, count, role, letter)
        labels = [column.label for column in columns]
        if given is not None and list(given) != labels and sorted(given) == sorted(labels):
            raise ValueError(f"{role}= renames by position and can't reorder: the model's are {labels}")
        if given is None:
            labels = (
                labels
                if len(set(labels)) == count and columns is not classes
                else [c.name or "" for c in columns]
            )
            labels = [printable(" ".join(label.split())) for label in labels]
            chosen = [_fresh(label, taken) if label else default for label, default in zip(labels, chosen)]
        return list(map(Port, chosen, columns))

    found = (
        ports(inputs, names.inputs, total_size(form.inputs), "inputs", "x"),
        ports(outputs, results, count, "outputs", "y"),
    )
    check_distinct([port.name for port in found[0]])
    return found


def identifiers(ports: Sequence[Port], letter: str, reserved: Collection[str] = ()) -> list[str]:
    """The ports' names as far as code can hold them: `Débit max.` becomes `Debit_max`."""
    taken, names = {name.upper() for name in reserved}, []
    for number, port in enumerate(ports, 1):
        plain = unicodedata.normalize("NFKD", port.name).encode("ascii", "ignore").decode()
        name = "_".join(re.findall(r"[A-Za-z0-9]+", plain)) or f"{letter}{number}"
        name = name if name[0].isalpha() else f"{letter}_{name}"
        names.append(name + _fresh(name.upper(), taken)[len(name) :])
    return names


def _fresh(name: str, taken: set[str]) -> str:
    found = next(
        one for n in range(1, len(taken) + 2) if (one := f"{name}_{n}" if n > 1 else name) not in taken
    )
    taken.add(found)
    return found
