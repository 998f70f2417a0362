"""A block's inputs and outputs, with the names, units and ranges that the model or its run knows."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jax.tree_util import DictKey, SequenceKey, keystr

from ..columns.records import Column
from ..layers import Ensemble
from ..layers.frames import Route
from .graph.nodes import Node
from .names import check_distinct, identifier, port_names, printable
from .tracing.program import Program, total_size
from .tracing.stepping import Step

# A name for each port in turn, or new names for some under their present ones.
Given = Sequence[str] | Mapping[str, str] | None


class Port(NamedTuple):
    """So many numbers in a row. `entry` is the name of the dict's entry that they belong to, if any."""

    name: str
    column: Column
    entry: str = ""
    size: int = 1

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
        return printable(
            ", ".join(filter(None, (self.name, f"{self.size} values" * (self.size > 1), self.note)))
        )


def entry_name(route: Route) -> str:
    """The keys that lead to an array, where a position counts from 1. It is empty outside any dict."""
    if not any(isinstance(step, DictKey) for step in route):
        return ""
    steps = (str(s.idx + 1) if isinstance(s, SequenceKey) else keystr((s,), simple=True) for s in route)
    return _one_line("_".join(steps))


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _unnamed(
    routes: Sequence[Route], nodes: Sequence[Node], known: Mapping[Route, Sequence[Column]]
) -> list[Port]:
    """Each number's port, under the name that the data gives it, if any."""
    ports = []
    for route, node in zip(routes, nodes):
        entry, columns = entry_name(route), known.get(route, ())
        if len(columns) == node.size:
            ports += [Port(column.label, column, entry) for column in columns]
        else:
            numbered = entry and node.size > 1
            ports += [
                Port(f"{entry}_{n + 1}" if numbered else entry, Column(), entry) for n in range(node.size)
            ]
    if len({port.name for port in ports if port.name}) < sum(bool(port.name) for port in ports):
        # The unit or the entry may tell two columns apart.
        full = lambda port: "_".join(filter(None, (port.entry, port.column.name)))
        return [port._replace(name=full(port)) if port.column.name else port for port in ports]
    return ports


def _data_ports(program: Program, form: Step) -> tuple[list[Port], list[Port]]:
    inputs = _unnamed(program.input_routes, form.inputs, program.input_columns)
    routes, count = program.sample.output_routes, total_size(form.outputs)
    classes = tuple(Column(str(one)) for one in program.names.classes)
    has_spread = isinstance(program.model, Ensemble) and program.model.spread
    columns = classes if len(classes) * (1 + has_spread) == count else program.names.outputs
    if has_spread:
        columns += tuple(Column(c.name and f"{c.label} spread", c.unit) for c in columns)
    if len(columns) != count or any(map(entry_name, routes)):
        return inputs, _unnamed(routes, form.outputs, {})
    is_short = len({column.label for column in columns}) == count and columns is not classes
    return inputs, [Port(column.label if is_short else column.name or "", column) for column in columns]


def ports_of(
    program: Program, form: Step, inputs: Given = None, outputs: Given = None, reserved: Collection[str] = ()
) -> tuple[list[Port], list[Port]]:
    """Named as given, or else as in the data, or else `x1`, `x2`, ... and `y1`, `y2`, ..."""
    taken = set(reserved).union(
        *(given or () for given in (inputs, outputs) if not isinstance(given, Mapping))
    )

    def named(ports: list[Port], given: Given, role: str, letter: str) -> list[Port]:
        if given is None or isinstance(given, Mapping):
            defaults = port_names(None, len(ports), role, letter)
            names = [fresh(_one_line(p.name), taken) if p.name else one for p, one in zip(ports, defaults)]
            given = renamed(names, given or {}, role)
        else:
            check_positions(ports, port_names(given, len(ports), role, letter), role)
        return [port._replace(name=n) for port, n in zip(ports, port_names(given, len(ports), role, letter))]

    ins, outs = _data_ports(program, form)
    ins, outs = named(ins, inputs, "inputs", "x"), named(outs, outputs, "outputs", "y")
    check_distinct([port.name for port in ins])
    return ins, outs


def renamed(names: Sequence[str], changes: Mapping[str, str], role: str) -> list[str]:
    if unknown := [name for name in changes if name not in names]:
        raise ValueError(f"{role}= renames {unknown[0]!r}, but the model's {role} are {names[:50]}")
    return [changes.get(name, name) for name in names]


def check_positions(ports: Sequence[Port], given: Sequence[str], role: str) -> None:
    """Refuses a list of names where it might put one on the wrong port."""
    names = [port.name for port in ports]
    known = {*names} - {""}
    is_moved = any(new != old and new in known for old, new in zip(names, given))
    if is_moved or (has_several_entries(ports) and list(given) != names):
        raise ValueError(
            f"{role}= renames by position and can't reorder: the model's are {names[:50]}"
            f"{', in the order of the sorted keys' * has_several_entries(ports)}. Leave it out, or give a "
            f"dict of the names to change, as in {role}={{{names[0]!r}: ...}}"
        )


def has_several_entries(ports: Sequence[Port]) -> bool:
    return len({port.entry for port in ports} - {""}) > 1


def listings(program: Program, stepped: Step | None) -> dict[str, list[Port]]:
    """The ports that exported code lists, under their roles, such as "input" and "step input"."""
    whole = ports_of(program, Step(*program.graph))
    if stepped is None:
        return dict(zip(("input", "output"), whole))
    found: dict[str, list[Port]] = {}
    for role, ports, of_step in zip(("input", "output"), whole, ports_of(program, stepped)):
        # The entries of a dict begin at other places in a step than in a whole sequence.
        is_keyed = any(port.entry for port in ports)
        found |= {role: ports, f"step {role}": of_step} if is_keyed else {role: of_step}
    return found


def landmarks(ports: Sequence[Port]) -> dict[int, Port]:
    """Under its place, each port that has a name in the data. An entry's first stands for all its numbers."""
    found, place = {}, 0
    for entry, group in itertools.groupby(ports, lambda port: not port.column.name and port.entry):
        run = list(group)
        if entry:
            found[place] = Port(entry, Column(), entry, len(run))
        else:
            found |= {place + i: port for i, port in enumerate(run) if port.column.name}
        place += len(run)
    return found


def code_names(
    ports: Sequence[Port], given: Given, role: str, language: str, reserved: Collection[str]
) -> list[str]:
    """The inputs' names in code. Those that were `given` must be fit for it as they are."""
    chosen = {*given.values()} if isinstance(given, Mapping) else {port.name for port in ports if given}
    names = [
        identifier(port.name, role, language, reserved) if port.name in chosen else made
        for port, made in zip(ports, identifiers(ports, "x", reserved))
    ]
    check_distinct(names)
    return names


def identifiers(ports: Sequence[Port], letter: str, reserved: Collection[str] = ()) -> list[str]:
    """The ports' names as far as code can hold them: `Débit max.` becomes `Debit_max`."""
    taken, names = {name.upper() for name in reserved}, []
    for number, port in enumerate(ports, 1):
        plain = unicodedata.normalize("NFKD", port.name).encode("ascii", "ignore").decode()
        name = "_".join(re.findall(r"[A-Za-z0-9]+", plain)) or f"{letter}{number}"
        name = name if name[0].isalpha() else f"{letter}_{name}"
        names.append(name + fresh(name.upper(), taken)[len(name) :])
    return names


def fresh(name: str, taken: set[str]) -> str:
    found = next(one for n in itertools.count(1) if (one := f"{name}_{n}" if n > 1 else name) not in taken)
    taken.add(found)
    return found
