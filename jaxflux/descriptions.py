"""Objects that stand for the code that builds them: they compare by value and print as that code."""

import dataclasses
import functools
import inspect
import sys
from annotationlib import Format, get_annotations
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, Self, dataclass_transform

import jax
import jax.numpy as jnp

from .arrays import Signature

_LINE_WIDTH = 88
_PLAIN = (bool, int, float, str, type(None), Signature, jax.tree_util.PyTreeDef)
# What a loss takes as `agg`, and a container as its connection. These read no globals either.
_FIXED = (jnp.mean, jnp.sum, sum, tuple)
# A subclass may write these, and still compute what its base does.
_BESIDE_COMPUTING = ("arguments", "children", "init", "keeps_integers", "mixes_samples", "setup", "stepwise")


def renamed(*, default: Any, alias: str) -> Any:
    """A field that the constructor takes under another name: Flux's `init=` would hide the method."""
    return dataclasses.field(default=default, metadata={"alias": alias})


@functools.cache
def _aliases(cls: Any) -> dict[str, str]:
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return {field.name: field.metadata["alias"] for field in fields if "alias" in field.metadata}


class _FrozenAfterInit(type):
    @property
    def __signature__(cls) -> inspect.Signature:
        constructor = cls.__init__  # type: ignore[misc]
        if constructor is object.__init__:
            return inspect.Signature()
        parameters = list(parameters_of(constructor).values())[1:]
        return inspect.Signature([p.replace(name=_aliases(cls).get(p.name, p.name)) for p in parameters])

    # A type checker would take this for the constructor of every subclass.
    if not TYPE_CHECKING:

        def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
            for name, alias in _aliases(cls).items():
                if alias in kwargs:
                    kwargs[name] = kwargs.pop(alias)
            instance = super().__call__(*args, **kwargs)
            fields = {name: _without_lists(value) for name, value in vars(instance).items()}
            vars(instance).update(fields, _fields=fields)
            return instance


@dataclass_transform(field_specifiers=(dataclasses.field, renamed))
class Description(metaclass=_FrozenAfterInit):
    """Base of layers and optimisers. Each subclass is a frozen dataclass, with or without the decorator.

    Fields can be assigned until the constructor returns. A class with its own `__init__` keeps each
    argument in a field of the same name, or overrides `arguments`. `builtin=True` says that a class which
    jaxflux doesn't export is its own all the same (see `is_builtin`). No subclass inherits that.
    `init=False` keeps the inherited constructor, which pyright would otherwise take for a generated one.
    """

    def __init_subclass__(cls, builtin: bool = False, init: bool = True) -> None:
        super().__init_subclass__()
        cls._declared_builtin = builtin  # type: ignore[attr-defined]
        # With these in the class's own dict, a user's @dataclass decorator leaves them alone.
        for name in ("__repr__", "__eq__", "__hash__"):
            if name not in vars(cls):
                setattr(cls, name, getattr(cls, name))
        own, inherited = annotated_names(cls), getattr(cls, "__dataclass_fields__", {})
        for name in vars(cls).keys() & inherited.keys() - set(own):
            if inherited[name] in dataclasses.fields(cls):  # type: ignore[arg-type]
                raise TypeError(
                    f"{cls.__name__}.{name} would have no effect, as the constructor sets that field. To "
                    f"change its default, annotate it, as in `{name}: object = ...`"
                )
        takes_any = inspect.isfunction(cls.__init__) and any(
            one.kind is one.VAR_POSITIONAL for one in parameters_of(cls.__init__).values()
        )
        if own and takes_any and "__init__" not in vars(cls):
            _add_keywords(cls, own)
        elif own:
            dataclasses.dataclass(
                cls, init=init and "__init__" not in vars(cls), repr=False, eq=False, frozen=True
            )
            del cls.__setattr__, cls.__delattr__

    def __setattr__(self, name: str, value: Any) -> None:
        if "_fields" in vars(self):
            raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot delete field {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        # Cached values stay behind, since a hash doesn't hold in another process.
        return {name: _picklable(value) for name, value in vars(self)["_fields"].items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _fields=state)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Description) and self._value == other._value)

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return as_code(self)

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The shortest `(args, kwargs)` that build an equal object."""
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        by_position = True
        for name, parameter in list(parameters_of(type(self).__init__).items())[1:]:
            value = getattr(self, name, parameter.default)
            if value is parameter.empty or by_value(value) == by_value(parameter.default):
                by_position = False
            elif parameter.kind is parameter.VAR_POSITIONAL:
                args += value
            elif by_position and parameter.kind is not parameter.KEYWORD_ONLY:
                args.append(value)
            else:
                kwargs[_aliases(type(self)).get(name, name)] = value
        return tuple(args), kwargs

    @functools.cached_property
    def _value(self) -> Hashable:
        return type(self), by_value(vars(self)["_fields"])

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._value)

    @functools.cached_property
    def _is_builtin(self) -> bool:
        return is_builtin_class(type(self)) and is_builtin(tuple(vars(self)["_fields"].values()))

    def _with_fields(self, **changes: Any) -> Self:
        """A copy with other values in some fields. It needs no constructor, which a subclass may change."""
        copy = object.__new__(type(self))
        copy.__setstate__(vars(self)["_fields"] | changes)
        return copy

    def _promises(self, name: str) -> bool:
        """Whether the member `name` speaks for this class: no subclass has changed the computation since."""
        for cls in type(self).__mro__:
            if name in vars(cls) or name in vars(self) or is_builtin_class(cls):
                return True
            if any(map(_computes, vars(cls).items())):
                return False
        return False


def _add_keywords(cls: Any, names: list[str]) -> None:
    """For new fields over a constructor that takes any number of arguments, which no dataclass can extend."""
    construct, arguments = cls.__init__, cls.arguments
    defaults = {name: vars(cls)[name] for name in names if name in vars(cls)}

    @functools.wraps(construct)
    def with_keywords(self: Any, /, *args: Any, **kwargs: Any) -> None:
        kwargs = defaults | kwargs
        if missing := [name for name in names if name not in kwargs]:
            raise TypeError(f"{cls.__name__} needs the keyword argument {missing[0]}")
        vars(self).update({name: kwargs.pop(name) for name in names if name not in parameters_of(construct)})
        construct(self, *args, **kwargs)

    def all_arguments(self: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = arguments(self)
        return args, kwargs | {name: getattr(self, name) for name in names}

    cls.__init__, cls.arguments = with_keywords, vars(cls).get("arguments", all_arguments)


def _computes(member: tuple[str, Any]) -> bool:
    name, value = member
    is_code = callable(value) or hasattr(value, "__get__")
    return is_code and not name.startswith("__") and name not in _BESIDE_COMPUTING


def is_builtin_class(cls: type) -> bool:
    return vars(cls).get("_declared_builtin", False) or public_name(cls) is not None


_HASHED_BY_VALUE = (Description, *_PLAIN)


class _Call:
    """Unpickles as `function(*args)`."""

    def __init__(self, function: Any, *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _public_object(name: str) -> Any:
    return getattr(sys.modules["jaxflux"], name)


def _picklable(value: Any) -> Any:
    """Public functions go by name, since JAX's compiled ones, `tanh` among them, can't be pickled."""
    if type(value) is tuple:
        return tuple(map(_picklable, value))
    if isinstance(value, functools.partial):
        return _Call(
            functools.partial(functools.partial, **value.keywords), _picklable(value.func), *value.args
        )
    return _Call(_public_object, name) if (name := public_name(value)) else value


def _without_lists(value: Any) -> Any:
    return tuple(map(_without_lists, value)) if type(value) in (list, tuple) else value


def by_value(value: Any) -> Hashable:
    """A hashable stand-in under which equal `partial`s and dicts are equal."""
    if isinstance(value, _HASHED_BY_VALUE):
        return value
    if isinstance(value, functools.partial):
        return functools.partial, by_value(value.func), by_value(value.args), by_value(value.keywords)
    if isinstance(value, dict):
        return dict, frozenset((name, by_value(entry)) for name, entry in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(by_value, value))
    return value if isinstance(value, Hashable) else (id, id(value))


def is_builtin(value: Any) -> bool:
    """Whether `value` is wholly jaxflux's own, so that equal values always compute the same thing."""
    if isinstance(value, Description):
        return value._is_builtin
    if isinstance(value, functools.partial):
        return is_builtin((value.func, value.args, tuple(value.keywords.values())))
    if isinstance(value, _PLAIN):
        return True
    if isinstance(value, tuple):
        return all(map(is_builtin, value))
    return public_name(value) is not None or any(value is known for known in _FIXED)


def cached_for_builtins[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Remembers results only for jaxflux's own objects. A user's function may read a global that changes."""
    remembered: Any = functools.lru_cache(256)(lambda key, x64: [])

    @functools.wraps(function)
    def cached(*args: Any) -> Result:
        if not is_builtin(args):
            return function(*args)
        if not (slot := remembered(by_value(args), jax.enable_x64.value)):
            slot.append(function(*args))
        return slot[0]

    return cached


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    """A function's parameters, as far as Python can tell them. Annotations may name what doesn't exist."""
    try:
        return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
    except ValueError:
        return {}


def annotated_names(cls: type) -> list[str]:
    return list(get_annotations(cls, format=Format.FORWARDREF))


def public_name(value: Any) -> str | None:
    """The name under which jaxflux exports this very object, if it does."""
    return _public_names().get(id(value))


@functools.cache
def _public_names() -> dict[int, str]:
    package = sys.modules["jaxflux"]
    names: dict[int, str] = {}
    for name in package.__all__:
        value = getattr(package, name)
        if id(value) not in names or getattr(value, "__name__", None) == name:
            names[id(value)] = name
    return names


def as_code(value: Any, indent: str | None = "") -> str:
    """The code that builds `value`. Long calls get a line for each argument, unless `indent` is None."""
    if name := public_name(value):
        return name
    if isinstance(value, Description):
        return _call(type(value).__name__, *value.arguments(), indent)
    if isinstance(value, functools.partial):
        return _call("partial", (value.func, *value.args), value.keywords, None)
    if type(value) is tuple:
        # A long tuple of numbers reads better on one line.
        is_nested = any(isinstance(entry, Description | tuple) for entry in value)
        code = _call("", value, {}, indent if is_nested else None)
        return f"{code[:-1]},)" if len(value) == 1 and not code.startswith("(\n") else code
    return getattr(value, "__name__", repr(value)) if callable(value) else repr(value)


def _call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], indent: str | None) -> str:
    def parts(indent: str | None) -> list[str]:
        keywords = [f"{keyword}={as_code(value, indent)}" for keyword, value in kwargs.items()]
        return [as_code(value, indent) for value in args] + keywords

    line = f"{name}({', '.join(parts(None))})"
    if indent is None or len(indent + line) <= _LINE_WIDTH:
        return line
    inner = indent + "    "
    return f"{name}(\n" + "".join(f"{inner}{part},\n" for part in parts(inner)) + f"{indent})"
