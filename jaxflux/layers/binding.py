"""What `Composite.compose` gets: its layers, bound to their parameters, the mode and a supply of keys."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn, Self

import jax
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from .. import kernels
from ..arrays import Tree, as_key
from ..traces.formulas import original
from ..traces.graph import graph_of, plain_jaxpr
from ..trees import in_state
from .base import Key, Layer
from .calling import apply_inside, inlined, placeholder, setting
from .nesting import Apply, Container, Function, Place, at_layer, recorded_outputs
from .padded import explaining_padded
from .sizes import NEEDS_EXAMPLE, NoExample, SizeError

_TRANSFORMED = "inside a loop or a transformation of JAX's, such as scan, vmap, jvp or checkpoint"


class Group(Container, builtin=True):
    """A field that is a tuple of layers. It holds them, and `compose` calls each."""

    layers: tuple[Layer, ...]

    def children(self) -> dict[Any, Layer]:
        return dict(enumerate(self.layers))

    def _with_children(self, children: Mapping[Any, Layer]) -> Self:
        return self._with_fields(layers=tuple(children.values()))

    @property
    def _as_written(self) -> Any:
        return tuple(layer._as_written for layer in self.layers)

    def wire(self, run: Any, x: Any) -> Any:
        raise SizeError(self, "is a tuple of layers, which only its Composite knows how to call")


class Layers:
    """The fields of a `Composite`, bound for one run of `compose`. Settings are as they were given."""

    def __init__(self, run: _Run) -> None:
        self._run = run
        vars(self).update(vars(run.owner)["_fields"])
        vars(self).update({name: _bound(run, (name,), child) for name, child in run.owner.children().items()})

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"layers has no field {name!r}. A field needs an annotation, as in `{name}: jf.Layer`"
        )

    @property
    def training(self) -> bool:
        """Whether this is training, and not inference."""
        return self._run.training

    def next_key(self) -> jax.Array:
        """A random key that nothing else gets."""
        name = type(self._run.owner).__name__
        if (key := self._run.next_key()) is None:
            raise ValueError(
                f"{name} asks for a random key, but the call has none. Draw only `if layers.training`, or "
                "pass one: model.apply(params, x, key=jax.random.key(0))"
            )
        if self._run.is_transformed():
            raise TypeError(
                f"{name} calls layers.next_key() {_TRANSFORMED}, where each pass would get the same key. "
                "Call it outside, and pass in the keys of jax.random.split(key, passes)"
            )
        return key


class Bound:
    """One layer of a `Composite`, called as a function of its input alone."""

    def __init__(self, run: _Run, place: Place) -> None:
        self._run, self._place = run, place

    def __call__(
        self, x: Any, /, *others: Any, training: bool | None = None, key: Any = None, **named: Any
    ) -> Any:
        """The layer's output. `training` and `key` stand in for the composite's, in this call."""
        if others or named:
            raise TypeError(
                f"{self!r} takes one input, and the keywords training and key. Pass several inputs as a "
                f"tuple, as in {self!r}((x, mask)). A function of several arguments is called through self"
            )
        return self._run.call(self._place, x, training, None if key is None else as_key(key))

    @property
    def params(self) -> Tree:
        """The layer's parameters, through which gradients flow as through a call."""
        return self._run.params_at(self._place)

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(
            f"{self!r} is one layer, which compose can only call as a whole. To index or loop over layers, "
            "give the field a tuple of them, such as tuple(chain)"
        )

    def __repr__(self) -> str:
        return f"layers.{self._place[0]}" + "".join(f"[{index}]" for index in self._place[1:])


def _bound(run: _Run, place: Place, layer: Layer) -> Any:
    if isinstance(layer, Group):
        return tuple(_bound(run, (*place, index), member) for index, member in layer.children().items())
    return Bound(run, place)


class _Member(NamedTuple):
    """The layer at a `place` in a `parent`, applied with the whole of the parent's parameters."""

    parent: Layer
    place: Place

    def apply(self, params: Tree, x: Any, *, training: bool, key: Key) -> tuple[Any, Tree]:
        run, name = Apply(self.parent, params, training, key), self.place[0]
        deeper: Any = _Member(self.parent.children()[name], self.place[1:]) if self.place[1:] else None
        return run(name, x, deeper), run.params


def _current_trace() -> Any:
    with core.take_current_trace() as current:
        return current


class _Run:
    """One run of `compose`."""

    def __init__(self, owner: Any, params: Tree, training: bool, key: Key) -> None:
        self.owner, self.params, self.training = owner, params, training
        self._key, self._count, self._trace = key, itertools.count(), _current_trace()

    def compose(self, x: Any) -> Any:
        with explaining_padded():
            return self.owner.compose(Layers(self), x)

    def is_transformed(self) -> bool:
        """Whether JAX is tracing a part of `compose`. That part may run many times, and must leak nothing."""
        return _current_trace() is not self._trace

    def next_key(self) -> Key:
        return None if self._key is None else kernels.fold_in(self._key, next(self._count))

    def params_at(self, place: Place) -> Tree:
        params = self.params
        for name in place:
            params = params[name]
        return params

    def call(self, place: Place, x: Any, training: bool | None, key: Key) -> Any:
        raise NotImplementedError


class Applying(_Run):
    """A run that computes. `params` has the new running statistics."""

    def __init__(self, owner: Any, params: Tree, training: bool, key: Key) -> None:
        Apply(owner, params, training, key)  # Refuses another model's parameters.
        super().__init__(owner, params, training, key)

    def call(self, place: Place, x: Any, training: bool | None, key: Key) -> Any:
        member, has_own_key = _Member(self.owner, place), key is not None
        training = self.training if training is None else training
        key = key if has_own_key else self.next_key()
        if not self.is_transformed():
            y, self.params = member.apply(self.params, x, training=training, key=key)
            return y
        with setting(recorded_outputs, None):
            if training or not (has_own_key or key is None):
                self._check_repeatable(member, x, training, key, has_own_key)
            return member.apply(self.params, x, training=training, key=key)[0]

    def _check_repeatable(self, member: _Member, x: Any, training: bool, key: Key, has_own_key: bool) -> None:
        """Refuses a call that needs a fresh key or has statistics to pass on, where neither is possible."""

        def run(key: Key, params: Tree) -> tuple[list[Any], Any]:
            with inlined():
                y, params = member.apply(params, x, training=training, key=key)
            return [leaf for path, leaf in jax.tree.leaves_with_path(params) if in_state(path)], y

        program, (statistics, _) = plain_jaxpr(run, key, self.params)
        graph, name = graph_of(program), Bound(self, member.place)
        where = f"{type(self.owner).__name__} calls {name!r} {_TRANSFORMED}"
        if any(original(value) not in graph.inputs for value in graph.outputs[: len(statistics)]):
            raise TypeError(
                f"{where}, from which its new running statistics can't come back. Use a Python loop, or a "
                f"layer without statistics such as LayerNorm, or only read them: {name!r}(x, training=False)"
            )
        if key is None or has_own_key:
            return
        # JAX's own analysis sees into inner loops, which are often handed a key that they never use.
        _, (uses_key, *_) = dce_jaxpr(program.jaxpr, True)
        if uses_key:
            raise TypeError(
                f"{where}, where each pass would draw the same random numbers. Split layers.next_key() "
                f"outside, and give each pass its own: {name!r}(x, key=key)"
            )


class SettingUp(_Run):
    """A run on shapes alone, which sets each layer up when it is first needed.

    `entries` lists the calls that get arrays of the input unchanged, with each array's position among them.
    """

    def __init__(self, owner: Any, key: jax.Array) -> None:
        super().__init__(owner, {}, False, key)
        self._made: dict[Place, Tree] = {}
        self._outside = self._trace
        self.entries: list[tuple[Place, Tree]] = []

    def finish(self, x: Any) -> Tree:
        """All parameters, for the example `x`."""
        # A layer may be called only in training.
        for training in () if isinstance(x, NoExample) else (False, True):
            self.training = training
            jax.eval_shape(lambda x: self._compose(x), x)
            if not self._unused():
                break
        why = None if isinstance(x, NoExample) else "compose never calls it"
        for place in self._unused():
            self._set_up(self.owner, place, None, why)
        return self._gathered()

    def _compose(self, x: Any) -> Any:
        self._trace = _current_trace()
        self._inputs = {id(leaf): position for position, leaf in enumerate(jax.tree.leaves(x))}
        return self.compose(x)

    def _unused(self) -> list[Place]:
        return [place for place in places_in(self.owner) if place not in self._made]

    def _gathered(self) -> Tree:
        def inside(layer: Layer, place: Place) -> Tree:
            if isinstance(layer, Group):
                return tuple(inside(member, (*place, index)) for index, member in layer.children().items())
            return self._made.get(place)

        return {name: inside(child, (name,)) for name, child in self.owner.children().items()}

    def params_at(self, place: Place) -> Tree:
        if place not in self._made:
            self._set_up(self.owner, place, None, "compose reads its parameters before it calls it")
        return self._made[place]

    def call(self, place: Place, x: Any, training: bool | None, key: Key) -> Any:
        if all(id(leaf) in self._inputs for leaf in jax.tree.leaves(x)):
            self.entries.append((place, jax.tree.map(lambda leaf: self._inputs[id(leaf)], x)))
        if place not in self._made:
            self._set_up(self.owner, place, placeholder(x))
        return apply_inside(_Member(self.owner, place), self._gathered(), x)

    def _set_up(
        self, parent: Layer, place: Place, example: Any, why: str | None = None, depth: int = 0
    ) -> None:
        """Makes the parameters at `place`. `why` says why there is no example, where `init` had one."""
        layer = parent.children()[place[depth]]
        # Outside whatever traces `compose`, so that the arrays outlive it.
        with at_layer(place[depth], layer), core.set_current_trace(self._outside):
            if isinstance(layer, Group):
                return self._set_up(layer, place, example, why, depth + 1)
            key = kernels.fold_in(self._key, list(places_in(self.owner)).index(place))  # type: ignore[arg-type]
            try:
                self._made[place] = {} if isinstance(layer, Function) else layer.init(key, example)
            except SizeError as error:
                if why is None or error.args[1] != NEEDS_EXAMPLE:
                    raise
                raise SizeError(layer, f"takes a size from its input, but {why}: give it its sizes") from None


def places_in(layer: Layer) -> Iterator[Place]:
    """The place of each layer that `compose` can call."""
    for name, child in layer.children().items():
        yield from ((name, *rest) for rest in (places_in(child) if isinstance(child, Group) else [()]))
