"""Which PyTorch module belongs to which of our layers.

The order of a `state_dict`'s keys is never used: a safetensors file has none, and PyTorch's own is that in
which the modules were made, not that in which they run.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from ..layers import Bidirectional, Chain, Layer, PairwiseFusion
from ..layers.nesting import Place
from ..layers.places import layers_along
from .assembly import are_equal
from .steps import Step
from .torch_state import Module, as_path, dotted
from .torch_weights import Fields

# Names that containers of either library put into a path, and that tell nothing of the layer.
_STRUCTURAL = ("layers", "forward", "backward")
# The containers whose layers have an order, even if they have names.
_ORDERED = (Chain, PairwiseFusion, Bidirectional)
_SHOWN = 6


@dataclasses.dataclass(eq=False)
class Slot:
    """Room for one PyTorch module, at `inner` within the layer of `step`."""

    step: Step
    inner: Place
    fields: Fields
    # Whether the model uses its arrays more than once, as PyTorch's does with several keys for them.
    is_tied: bool

    @property
    def place(self) -> Place:
        return self.step.place + self.inner

    @functools.cached_property
    def path(self) -> Place:
        """The place as a key of PyTorch's is read, in which a name of digits is a number."""
        return as_path(self.place)

    def is_named_as(self, module: Module) -> bool:
        """Whether the module's path has those names of the slot that are digits, in their order."""
        rest = iter(module.path)
        return all(int(name) in rest for name in self.place if _is_digits(name))

    def takes(self, module: Module) -> bool:
        shapes = {field: array.shape for field, array in module.arrays.items()}
        return shapes.keys() == self.fields.keys() and all(shapes[f] in self.fields[f] for f in shapes)

    def __str__(self) -> str:
        name = lambda field: dotted((*self.inner, field) if len(self.fields) > 1 else self.inner or (field,))
        needs = ", ".join(f"{name(f)!r} {' or '.join(map(str, shapes))}" for f, shapes in self.fields.items())
        return f"{self.step.title} needs {needs}"


def match(
    model: Layer, slots: list[Slot], modules: list[Module], names: Mapping[Any, str]
) -> dict[Slot, Module]:
    """A module for each slot. The slots are in the model's order."""
    given: dict[Any, Place] = {as_path(ours): as_path(theirs) for ours, theirs in names.items()}
    for ours, theirs in given.items():
        for prefix, items, owner in (ours, slots, "the model"), (theirs, modules, "the state_dict"):
            if not any(item.path[: len(prefix)] == prefix for item in items):
                raise ValueError(
                    f"names= has {dotted(prefix)!r}, but {owner} has no arrays there. "
                    f"It has them at {_listed(repr(dotted(item.path)) for item in items)}"
                )
    modules = sorted(modules, key=lambda module: [(isinstance(part, str), part) for part in module.path])
    homes = {slot: _longest(given, slot.path) for slot in slots}
    homes_there = {module: _longest(given.values(), module.path) for module in modules}
    pairs: dict[Slot, Module] = {}
    for prefix in dict.fromkeys([*given.values(), None]):
        here = {s: s.path[len(home or ()) :] for s, home in homes.items() if given.get(home) == prefix}
        there = {m: m.path[len(prefix or ()) :] for m, home in homes_there.items() if home == prefix}
        # Several layers may be given the one module, whose weights they then both start with.
        is_shared = prefix is not None and len(there) == 1 and len({homes[s] for s in here}) == len(here)
        pairs |= dict.fromkeys(here, *there) if is_shared else _pair(model, here, there)
    _check(slots, modules, pairs)
    return pairs


def _pair(model: Layer, slots: dict[Slot, Place], modules: dict[Module, Place]) -> dict[Slot, Module]:
    """By names, then by names without a beginning that all of one side share, and then by shapes."""
    pairs: dict[Slot, Module] = {}
    for naming in _names, _own_names:
        ours, theirs = (_grouped(items, naming(items).get) for items in (slots, modules))
        for name, group in ours.items():
            if len(others := theirs.get(name, [])) == len(group):
                pairs |= zip(_in_order_of(model, group, others), others)
        slots = {slot: path for slot, path in slots.items() if slot not in pairs}
        modules = {module: path for module, path in modules.items() if module not in pairs.values()}
    for fitting, group in _grouped(slots, lambda slot: tuple(filter(slot.takes, modules))).items():
        free = [module for module in fitting if module not in pairs.values()]
        pairs |= _in_turn(model, group, free)
    return pairs


def _in_turn(model: Layer, slots: list[Slot], modules: list[Module]) -> dict[Slot, Module]:
    """The modules for slots that each of them fits, if both have an order."""
    if len(modules) > len(slots) and any(slot.is_tied for slot in slots):
        modules = [m for n, m in enumerate(modules) if not any(_is_copy(m, one) for one in modules[:n])]
    if len(modules) != len(slots):
        return {}
    if not (ordered := _in_order_of(model, slots, modules)):
        ours, theirs = ([repr(dotted(item.path)) for item in items] for items in (slots, modules))
        raise ValueError(
            f"neither names nor shapes tell which of PyTorch's {_listed(theirs)} belongs to which of "
            f"{_listed(slot.step.title for slot in slots)}. Give the layers PyTorch's names, or say which "
            f"is which: names={{{_listed(f'{path}: ...' for path in ours)}}}"
        )
    return dict(zip(ordered, modules))


def _check(slots: list[Slot], modules: list[Module], pairs: dict[Slot, Module]) -> None:
    wrong = [f"{slot}, but got {module}" for slot, module in pairs.items() if not slot.takes(module)]
    tied = [module for slot, module in pairs.items() if slot.is_tied]
    missing = [str(slot) for slot in slots if slot not in pairs]
    spare = [str(m) for m in modules if m not in pairs.values() and not any(_is_copy(m, t) for t in tied)]
    sections = {
        "Layers that get the wrong arrays": wrong,
        "Layers that have no match": missing,
        "Arrays that are left over": spare,
    }
    if any(sections.values()):
        lists = (f"{title}:\n  " + _listed(lines, "\n  ") for title, lines in sections.items() if lines)
        hint = "Say which is which with names=, and leave arrays out with ignore="
        if any(_is_transposed(module, slot) for slot, module in pairs.items()):
            hint += ". If weights are (in, out), list all such modules in transposed=, the square ones too"
        raise ValueError("\n".join(["the state_dict doesn't fit the model.", *lists, hint]))


def _is_transposed(module: Module, slot: Slot) -> bool:
    shape, wanted = np.shape(module.arrays.get("weight", 0)), slot.fields.get("weight", ())
    return len(shape) == 2 and shape not in wanted and shape[::-1] in wanted


def _names(paths: dict[Any, Place]) -> dict[Any, Place]:
    """The paths without their numbers, which differ wherever one library has a layer more."""
    is_name = lambda part: isinstance(part, str) and part not in _STRUCTURAL
    return {item: tuple(filter(is_name, path)) for item, path in paths.items()}


def _own_names(paths: dict[Any, Place]) -> dict[Any, Place]:
    names = _names(paths)
    shared = len(_shared(names.values()))
    return {item: name[shared:] for item, name in names.items()}


def _in_order_of(model: Layer, slots: list[Slot], modules: list[Module]) -> list[Slot]:
    """The slots in the order of the modules, or none unless numbers or a chain put each before the next.

    The order of a Composite's fields says nothing. Names of digits are numbers if PyTorch has them all.
    """

    def rank(slot: Slot) -> list[tuple[bool, int]]:
        steps = zip(layers_along(model, slot.step.place), slot.step.place)
        return [
            (False, int(n)) if _is_digits(n) else (True, list(one.children()).index(n)) for one, n in steps
        ]

    def follows(a: Slot, b: Slot) -> bool:
        if _differ_in_a_number(*((a.path, b.path) if by_digits else (a.place, b.place))):
            return True
        return a.step is not b.step and isinstance(
            layers_along(model, _shared([a.place, b.place]))[-1], _ORDERED
        )

    named = {slot for slot in slots if any(map(slot.is_named_as, modules))}
    by_digits = len(named) == len(slots)
    slots = sorted(slots, key=rank) if by_digits else slots
    keep_names = all(slot.is_named_as(module) for slot, module in zip(slots, modules) if slot in named)
    are_numbered = all(_differ_in_a_number(a.path, b.path) for a, b in itertools.pairwise(modules))
    return (
        slots
        if keep_names and are_numbered and all(itertools.starmap(follows, itertools.pairwise(slots)))
        else []
    )


def _is_digits(name: Any) -> bool:
    return isinstance(name, str) and name.isdecimal()


def _differ_in_a_number(a: Place, b: Place) -> bool:
    at = len(_shared([a, b]))
    return all(len(path) > at and isinstance(path[at], int) for path in (a, b))


def _shared(paths: Iterable[Place]) -> Place:
    """The beginning that all paths have."""
    return tuple(parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths)))


def _is_copy(a: Module, b: Module) -> bool:
    return a.arrays.keys() == b.arrays.keys() and are_equal(a.arrays, b.arrays)


def _grouped(items: Iterable[Any], key: Callable[[Any], Any]) -> dict[Any, list[Any]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _longest(prefixes: Iterable[Place], path: Place) -> Place | None:
    return max((prefix for prefix in prefixes if path[: len(prefix)] == prefix), key=len, default=None)


def _listed(texts: Iterable[str], separator: str = ", ") -> str:
    texts = list(texts)
    return separator.join(texts[:_SHOWN] + [f"and {len(texts) - _SHOWN} more"] * (len(texts) > _SHOWN))
