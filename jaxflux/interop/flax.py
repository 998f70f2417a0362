"""Flax Linen modules as layers, and layers as Linen modules. Flax is imported when first needed."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from ..arrays import Tree
from ..descriptions import as_code, by_value, parameters_of
from ..layers.base import Key, Layer
from ..layers.nesting import as_layer
from ..layers.sizes import NoExample
from ..trees import STATE, in_state, trainable

__all__ = ["from_flax", "to_flax"]

# The names under which Flax modules take their mode, each with its value in training.
_MODES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def _linen() -> Any:
    try:
        from flax import linen
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("this needs Flax: pip install flax") from error
    return linen


class from_flax(Layer):
    """A Flax Linen module as a layer. `init` needs an example, and a tuple is passed as several arguments.

    The parameters are `{"params": ...}`, with any other collection, such as `batch_stats`, under
    `"state"`. An argument or field of the module named `train`, `training`, `is_training`,
    `deterministic` or `use_running_average` follows the mode, and the key is its `"dropout"` stream.

    >>> from flax import linen as nn
    >>> model = jf.Chain(jf.interop.from_flax(nn.Dense(3)), jf.relu)
    >>> model, model.init(0, np.ones((5, 2)))[0]["params"]["kernel"].shape
    (Chain(from_flax(Dense(features=3)), relu), (2, 3))
    """

    module: Any

    def __post_init__(self) -> None:
        if not isinstance(self.module, _linen().Module):
            raise TypeError(
                f"from_flax takes a flax.linen.Module, such as nn.Dense(3), but got {self.module!r}"
            )

    @functools.cached_property
    def _value(self) -> Hashable:
        return type(self), _hashable(self.module)

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (_one_line(self.module),), {}

    def setup(self, key: jax.Array, x: Any) -> Tree:
        if isinstance(x, NoExample):
            x._refuse()
        module, mode = self._in_mode(training=False)

        # Compiled, so that the module's output for the example is never computed.
        @jax.jit
        def variables(key: jax.Array) -> Tree:
            return module.init(key, *jax.tree.map(jnp.zeros_like, _as_arguments(x)), **mode)

        return self.from_variables(variables(key))

    def apply(self, params: Tree, x: Any, *, training: bool = False, key: Key = None) -> tuple[Any, Tree]:
        module, mode = self._in_mode(training)
        y, changed = module.apply(
            self.to_variables(params),
            *_as_arguments(x),
            # Flax draws on the "params" stream for any stream that it wasn't given.
            rngs=None if key is None else {"dropout": key, "params": jax.random.fold_in(key, 1)},
            mutable=list(params.get(STATE, ())) if training else [],
            **mode,
        )
        # A collection that the module sows into grows at each call, and is no state to keep.
        alike = lambda name: len(jax.tree.leaves(changed[name])) == len(jax.tree.leaves(params[STATE][name]))
        changed = {name: changed[name] for name in changed if alike(name)}
        return y, ({**params, STATE: {**params[STATE], **changed}} if changed else params)

    def from_variables(self, variables: Tree) -> Tree:
        """This layer's parameters from the module's variables, such as those of a trained model."""
        from flax.core import meta, unfreeze

        state = dict(unfreeze(meta.unbox(variables)))
        weights = state.pop("params", {})
        if any(in_state(path) for path, _ in jax.tree.leaves_with_path(weights)):
            raise ValueError(
                f"from_flax: the name {STATE!r} marks what isn't trained; rename it in the module"
            )
        return {"params": weights} | ({STATE: state} if state else {})

    def to_variables(self, params: Tree) -> Tree:
        """The variables that the module's own `apply` takes."""
        return {"params": params["params"], **params.get(STATE, {})}

    def _in_mode(self, training: bool) -> tuple[Any, dict[str, bool]]:
        """The module and the keywords of its call, set for training or for inference."""
        mode = {name: training == in_training for name, in_training in _MODES.items()}
        accepted = parameters_of(self.module.__call__)
        # Flax refuses a setting that is both a field and an argument.
        fields = {
            field.name: None if field.name in accepted else mode[field.name]
            for field in dataclasses.fields(self.module)
            if field.name in mode
        }
        return self.module.clone(**fields), {name: mode[name] for name in mode if name in accepted}


def _as_arguments(x: Any) -> tuple[Any, ...]:
    return x if type(x) is tuple else (x,)


def _settings(module: Any) -> dict[str, Any]:
    """The fields of a module that differ from their defaults."""
    return {
        field.name: getattr(module, field.name)
        for field in dataclasses.fields(module)
        if field.name != "parent" and _hashable(getattr(module, field.name)) != _hashable(field.default)
    }


def _hashable(value: Any) -> Any:
    """A stand-in for a module, whose own hash fails where a field is a list, as in `nn.Sequential`."""
    if isinstance(value, list | tuple):
        return tuple(map(_hashable, value))
    if isinstance(value, _linen().Module):
        return type(value), _hashable(list(_settings(value).items()))
    return by_value(value)


class _Code(str):
    __repr__ = str.__str__


def _one_line(value: Any) -> Any:
    """What prints as the call that builds a module, whose own `repr` takes a line for every field."""
    if isinstance(value, list | tuple):
        return tuple(map(_one_line, value))
    if not isinstance(value, _linen().Module):
        return value
    settings = [f"{name}={as_code(_one_line(entry), None)}" for name, entry in _settings(value).items()]
    return _Code(f"{type(value).__name__}({', '.join(settings)})")


def to_flax(model: Any, params: Tree = None) -> Any:
    """`model` as a Flax Linen module, called as `module(x, train=False)`. Its `init` gives `params` if set.

    Weights are the collection `"params"` and running statistics `"batch_stats"`, both as nested dicts, and
    dropout draws on the `"dropout"` stream. `module.to_params(variables, example)` gives our tree back.

    >>> module = jf.interop.to_flax(jf.Chain(jf.Dense(2, 3), jf.BatchNorm(3)))
    >>> variables = module.init(jax.random.key(0), np.ones((5, 2)))
    >>> variables["params"]["0"]["weight"].shape, module.apply(variables, np.ones((5, 2))).shape
    ((2, 3), (5, 3))
    """
    nn, layer = _linen(), as_layer(model)
    from flax.traverse_util import flatten_dict, unflatten_dict

    class Jaxflux(nn.Module):  # type: ignore[name-defined]
        @nn.compact
        def __call__(self, x: Any, train: bool = False, **mode: bool) -> Any:
            if unknown := mode.keys() - _MODES.keys():
                raise TypeError(f"unexpected arguments {sorted(unknown)}; the mode is one of {list(_MODES)}")
            training = train or any(value == _MODES[name] for name, value in mode.items())
            if self.is_initializing():
                training = False
                if not jax.tree.leaves(self.variables):
                    start = layer.init(self.make_rng("params"), x) if params is None else params
                    self._store(start, "params", "batch_stats")
            key = self.make_rng("dropout") if training and self.has_rng("dropout") else None
            y, updated = layer.apply(self.to_params(self.variables, x), x, training=training, key=key)
            if training:
                self._store(updated, "batch_stats")
            return y

        @nn.nowrap
        def to_params(self, variables: Tree, example: Any) -> Tree:
            template = jax.eval_shape(lambda: layer.init(0, example))
            values = flatten_dict(variables)
            if missing := [place for place in _places(template) if place not in values]:
                raise ValueError(f"the variables lack {'/'.join(missing[0])}; are they another module's?")
            return jax.tree.unflatten(jax.tree.structure(template), [values[p] for p in _places(template)])

        @nn.nowrap
        def _store(self, tree: Tree, *collections: str) -> None:
            variables = unflatten_dict(dict(zip(_places(tree), jax.tree.leaves(tree))))
            for collection in collections:
                for name, value in variables.get(collection, {}).items():
                    self.put_variable(collection, name, value)

    return Jaxflux()


def _places(params: Tree) -> list[tuple[str, ...]]:
    """Where each array stands in Flax's variables: its collection, and then its path as names."""
    return [
        (
            "params" if is_weight else "batch_stats",
            *(jax.tree_util.keystr((step,), simple=True) for step in path),
        )
        for path, is_weight in jax.tree.leaves_with_path(trainable(params))
    ]
