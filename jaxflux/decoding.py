"""A sequence model run a few steps at a time, with a cache of what it has seen, and text drawn from it."""

import dataclasses
import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import Signature, Tree, as_key, check_count, signature, snapshot, wide_dtype
from .descriptions import Description, cached_for_builtins, is_builtin
from .kernels import is_jit_disabled, tuned_for_cpu
from .layers import Layer, SizeError
from .layers.calling import apply_inside, compute_dtype, full_precision
from .layers.nesting import as_layer, layers_in
from .layers.padded import all_padded
from .layers.sizes import describe_place
from .prediction import as_arrays
from .results import as_one, params_of
from .runtime.choosing import choose
from .runtime.programs import Program, program
from .traces.endings import ending_of
from .traces.graph import trace
from .traces.memory import marking
from .traces.rows import COMBINES, ORDERS
from .traces.steps import NotStepwise, Stepper, check_same_arithmetic

__all__ = ["Decoder", "decode", "generate"]

# JAX leaves operations out on an axis of length 1, so both traces must be longer.
_SHORTEST = 3
_PROBLEMS = {
    COMBINES: "mixes the steps of a sequence",
    ORDERS: "moves steps about, or depends on how many there are",
}
_WHAT_WORKS = (
    "Only recurrent layers, and attention with causal=True and no mask or bias, may look at other steps. "
    "Their final states and attention weights must go unused, and they must be outside any loop or vmap"
)


class _Steps:
    """A model's compiled step, for sequences like `x` that grow from `first` to `length` steps."""

    def __init__(self, model: Layer, params: Signature, x: Signature, first: int, length: int) -> None:
        self.x, self.length = x, length
        longest = max(length, _SHORTEST)
        lengths = longest, longest - 1
        (whole, y), (short, _) = (_traced(model, params, x, steps) for steps in lengths)
        try:
            self._stepper = Stepper(whole, short, lengths)
            # Python code may branch on the length. The two ends show any limit that lies between them.
            if first < longest - 1:
                start, _ = _traced(model, params, x, first)
                if first > 1:
                    Stepper(whole, start, (longest, first))
                else:
                    check_same_arithmetic(whole, start)
        except NotStepwise as error:
            raise ValueError(_refusal(model, *error.args[0])) from None
        self._outputs: Any = jax.tree.structure(y)
        self.ending = ending_of(whole.outputs[0])
        self._programs: dict[Any, Program] = {}

    def __call__(self, params: Tree, x: Any, position: Any, cache: list[Tree] | None) -> Any:
        """`run`, compiled. Equal traces share a program, so a second `decode` compiles nothing."""
        args = params, x, jnp.add(position, np.int32(0)), cache
        # Inside the caller's own `jit`, that sum is a tracer whatever the arguments are.
        if is_jit_disabled() or any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args)):
            return self.run(*args)
        placement = choose(None, params, x)
        if (key := (placement, _count_steps(x), cache is None)) not in self._programs:
            self._programs[key] = program(self.run, placement.put(args), placement, False)
        return self._programs[key](*placement.put(args))

    def run(self, params: Tree, x: Any, position: Any, cache: list[Tree] | None) -> tuple[Any, list[Tree]]:
        count = _count_steps(x)
        with tuned_for_cpu(False), full_precision():
            ys, cache = self._stepper(jax.tree.leaves((params, x)), count, position, cache)
        # Compiled code can't refuse a step past the end.
        spoilt = lambda y: jnp.nan if jnp.issubdtype(y.dtype, jnp.inexact) else jnp.invert(jnp.zeros_like(y))
        ys = [jnp.where(position + count > self.length, spoilt(y), y) for y in ys]
        return self._outputs.unflatten(ys), cache


_remembered_steps = cached_for_builtins(lambda precision, *args: _Steps(*args))


def _steps_of(model: Layer, params: Tree, x: Any, length: int) -> _Steps:
    # A trace holds the precision of its products.
    precision = jax.default_matmul_precision.value
    # Our own layers compute the same for any length, so one trace serves every prompt.
    first = length if is_builtin(model) else _count_steps(x)
    return _remembered_steps(precision, model, signature(params), _one_step(x), first, length)


def _traced(model: Layer, params: Signature, x: Signature, steps: int) -> Any:
    resized = lambda a: jax.ShapeDtypeStruct((a.shape[0], steps, *a.shape[2:]), a.dtype)
    try:
        with marking():
            return trace(
                functools.partial(apply_inside, model), params.abstract(), jax.tree.map(resized, x.abstract())
            )
    except Exception as error:
        error.add_note(f"while it was traced for decoding, on a sequence of {steps} steps")
        raise


def _refusal(model: Layer, kind: str, scopes: tuple[str, ...]) -> str:
    layers = layers_in(scopes)
    place = describe_place(tuple(int(name) if name.isdigit() else name for name, _ in layers))
    culprit = f"{layers[-1][1]} at {place}" if layers else type(model).__name__
    problem = _PROBLEMS.get(kind, "does something that isn't proved to keep steps apart, such as a loop")
    return f"{culprit} can't be run a step at a time, as it {problem}. {_WHAT_WORKS}"


def _count_steps(x: Any) -> int:
    shapes = [array.shape for array in jax.tree.leaves(x)]
    if all_padded(x):
        raise TypeError("decoding takes sequences of one length, and not Padded ones")
    if len({shape[:2] for shape in shapes}) != 1 or len(shapes[0]) < 2 or not shapes[0][1]:
        raise ValueError(
            f"decoding takes the axes (batch, time, ...), with at least one step, but got {shapes}. "
            "For one sequence pass x[None], and for one step of each x[:, None]"
        )
    return shapes[0][1]


def _one_step(x: Any) -> Signature:
    return signature(jax.tree.map(lambda a: jax.ShapeDtypeStruct((len(a), 1, *a.shape[2:]), a.dtype), x))


def _converted(model: Layer, params: Tree, x: Any) -> Any:
    x = model.convert(x, wide_dtype(compute_dtype(params)))
    _count_steps(x)
    return jax.tree.map(jnp.asarray, snapshot(x))


def _unpacked(model: Any, params: Tree) -> tuple[Layer, Tree]:
    model, params = as_one(model, params)
    return as_layer(model), as_arrays(snapshot(params_of(params)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Decoder:
    """A model part of the way through its sequences, as `decode` gives it. `position` counts the steps.

    It never changes, so several continuations can start from one. It is a JAX tree, which `jit` can take and
    `scan` can carry.

    >>> model = jf.GRU(2, 3)
    >>> jf.decode(model, model.init(0), np.ones((1, 4, 2)), length=10)[1]
    Decoder(at step 4 of 10)
    """

    params: Tree
    cache: list[Tree] | None
    position: Any
    _model: Layer = dataclasses.field(metadata={"static": True})
    _steps: _Steps = dataclasses.field(metadata={"static": True})

    def step(self, x: Any) -> tuple[Any, Decoder]:
        """The outputs for the next steps `x`, `(N, any number, ...)`, and the decoder that has seen them."""
        steps, x = self._steps, _converted(self._model, self.params, x)
        if _one_step(x) != steps.x:
            wanted, got = (
                ", ".join(f"{dtype} {shape}" for shape, dtype in one.arrays)
                for one in (steps.x, _one_step(x))
            )
            raise ValueError(f"each step must be like those of the first call, {wanted}, but is {got}")
        count = _count_steps(x)
        known = 0 if isinstance(self.position, jax.core.Tracer) else int(self.position)
        if known + count > steps.length:
            raise ValueError(
                f"{known + count} steps don't fit in a cache of length={steps.length}: give decode more"
            )
        y, cache = steps(self.params, x, self.position, self.cache)
        return y, dataclasses.replace(self, cache=cache, position=self.position + count)

    def __repr__(self) -> str:
        return f"Decoder(at step {self.position} of {self._steps.length})"


def decode(model: Any, params: Tree, x: Any, *, length: int) -> tuple[Any, Decoder]:
    """The outputs for the first steps `x`, `(N, time, ...)`, and a `Decoder` for up to `length` in all.

    Together its outputs are those of the whole sequence, but no step is computed twice: attention keeps its
    keys and values, and a recurrent layer its state. A model that can't be run in this way is refused.

    >>> attention = jf.MultiHeadAttention(8, nheads=2, causal=True, return_weights=False)
    >>> model = jf.Chain(jf.Embedding(10, 8), jf.add_positions, attention, jf.Dense(8, 10))
    >>> params = model.init(0)
    >>> _, decoder = jf.decode(model, params, [[3, 1, 4]], length=16)
    >>> logits, decoder = decoder.step([[1]])
    >>> np.allclose(logits[:, 0], model(params, [[3, 1, 4, 1]])[:, 3], atol=1e-5)
    True
    """
    check_count("length", length, 1)
    model, params = _unpacked(model, params)
    x = _converted(model, params, x)
    return Decoder(params, None, 0, model, _steps_of(model, params, x, int(length))).step(x)


def _may_be_probabilities(scores: jax.Array) -> jax.Array:
    return (scores.min() >= 0) & (scores.max() > 0) & (scores.max() <= 1.01)


class _Generation(Description, builtin=True):
    """From a prompt to the tokens that follow, and for each step whether its scores were numbers, and
    whether they may be probabilities though they were taken for logits."""

    model: Layer
    count: int
    top_k: int | None
    is_greedy: bool

    def __call__(self, params: Tree, prompt: jax.Array, key: jax.Array, temperature: Any) -> tuple[Any, Any]:
        # The last token is drawn, but never read.
        steps = _steps_of(self.model, params, prompt, prompt.shape[1] + self.count - 1)

        def next_token(tokens: jax.Array, position: Any, cache: Any) -> tuple[jax.Array, Any, Any]:
            y, cache = steps.run(params, tokens, position, cache)
            if not (hasattr(y, "ndim") and y.ndim == 3 and jnp.issubdtype(y.dtype, jnp.floating)):
                found = jax.tree.map(lambda a: f"{a.dtype} {a.shape}", y)
                raise SizeError(self.model, f"must give scores (batch, time, vocabulary), but gives {found}")
            scores = y[:, -1].astype(wide_dtype(y.dtype))
            is_unclear = steps.ending.kind is None and not self.is_greedy and _may_be_probabilities(scores)
            scores = jnp.log(scores) if steps.ending.is_squashed else scores
            token = self._draw(scores, jax.random.fold_in(key, position + tokens.shape[1]), temperature)
            return (
                token.astype(prompt.dtype),
                jnp.array([jnp.isfinite(scores.max(-1)).all(), is_unclear]),
                cache,
            )

        def step(carry: Any, position: jax.Array) -> tuple[Any, Any]:
            token, flags, cache = next_token(carry[0][:, None], position, carry[1])
            return (token, cache), (token, flags)

        first, flags, cache = next_token(prompt, 0, None)
        positions = jnp.arange(prompt.shape[1], steps.length, dtype=jnp.int32)
        _, (others, later_flags) = jax.lax.scan(step, (first, cache), positions)
        return jnp.vstack([first, others]).T, jnp.vstack([flags, later_flags]).T

    def _draw(self, scores: jax.Array, key: jax.Array, temperature: Any) -> jax.Array:
        if self.is_greedy:
            return scores.argmax(-1)
        # With the largest at 0, no temperature is so low that a score overflows upwards.
        draw = lambda scores: jax.random.categorical(key, (scores - scores.max(-1)[:, None]) / temperature)
        if self.top_k is None or self.top_k >= scores.shape[-1]:
            return draw(scores)
        best, tokens = jax.lax.top_k(scores, self.top_k)
        return jnp.take_along_axis(tokens, draw(best)[:, None], -1)[:, 0]


def generate(
    model: Any,
    params: Tree,
    prompt: Any,
    count: int,
    *,
    key: Any = None,
    temperature: float = 1.0,
    top_k: int | None = None,
) -> np.ndarray:
    """The `count` tokens that follow the tokens `prompt`, `(N, time)`, as `(N, count)`, in one program.

    The model gives logits `(N, time, vocabulary)`, or ends in a softmax. Each token is drawn from
    `softmax(logits / temperature)` over the `top_k` likeliest, with `key`, a seed or a JAX key.
    `temperature=0` always takes the likeliest, and needs no key.

    >>> successor = {"weight": np.roll(np.eye(4), 1, axis=1)}
    >>> jf.generate(jf.Embedding(4, 4), successor, [[0, 1]], 5, temperature=0).tolist()
    [[2, 3, 0, 1, 2]]
    """
    check_count("count", count, 1)
    if top_k is not None:
        check_count("top_k", top_k, 1)
    if not (isinstance(temperature, numbers.Real) and 0 <= temperature < math.inf):
        raise ValueError(f"temperature must be a number from 0 up, but is {temperature!r}")
    is_greedy = bool(temperature < np.finfo(np.float32).tiny)
    if key is None and not is_greedy:
        raise ValueError("generate draws at random: pass key=, a seed or a JAX key, or else temperature=0")
    model, params = _unpacked(model, params)
    prompt = _converted(model, params, prompt)
    if not (hasattr(prompt, "ndim") and prompt.ndim == 2 and jnp.issubdtype(prompt.dtype, jnp.integer)):
        raise ValueError("generate takes a prompt of integer tokens (batch, time), for a model of such input")
    args = params, prompt, as_key(0 if key is None else key), np.float32(temperature)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args)):
        raise TypeError(
            "generate compiles its own loop and gives NumPy arrays, so it can't run under jax.jit, vmap or "
            "grad. For several texts, repeat the prompt along its batch axis; inside JAX, use jf.decode"
        )
    placement = choose(None, params, prompt)
    args = placement.put(args)
    function = _Generation(model, int(count), top_k and int(top_k), is_greedy)
    tokens, (are_sound, are_unclear) = jax.device_get(program(function, args, placement, False)(*args))
    if not are_sound.all():
        raise FloatingPointError(
            f"the model's scores are not finite after {prompt.shape[1] + are_sound.argmin()} tokens. Is "
            "a token outside an Embedding's vocabulary, or the text longer than its table of positions?"
        )
    if are_unclear.all():
        raise ValueError(
            "the model's scores all lie between 0 and 1, but it doesn't end in a softmax, so they may be "
            "logits or probabilities. End the model with jnp.log if they are probabilities, and with "
            "jf.logsoftmax if they are logits"
        )
    return np.array(tokens)
