"""Jobs drawn from a seed, each with a reference that is written in `lax`, `jax.grad` and optax alone."""

import collections
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import jaxflux as jf

WIDTH, CLASSES, STEPS = 4, 3, 5


class Gate(jf.Layer):
    stepwise = True

    def setup(self, key, x):
        return {"gate": jax.random.normal(key, (WIDTH,), "float32")}

    def forward(self, params, x):
        return x * jax.nn.sigmoid(jnp.broadcast_to(params["gate"], x.shape))


class Doubled(jf.Dense):
    def forward(self, params, x):
        return 2 * super().forward(params, x)


class Centred(jf.Dense):
    """Mixes the rows, though its base doesn't."""

    def forward(self, params, x):
        return super().forward(params, x - x.mean(0, keepdims=True))


class Wrapper(jf.Layer):
    inner: jf.Layer

    def setup(self, key, x):
        return self.inner.init(key, x)

    def apply(self, params, x, *, training=False, key=None):
        return self.inner.apply(params, x, training=training, key=key)


class Twice(jf.Composite):
    inner: jf.Layer

    def compose(self, layers, x):
        return layers.inner(x + layers.inner(x))


class Tied(jf.Composite):
    inner: jf.Layer

    def compose(self, layers, x):
        return layers.inner(x) @ layers.inner.params["weight"].T


def twice(reference):
    def composed(p, x, training):
        y, inner = reference(p["inner"], x, training)
        y, inner = reference(inner, x + y, training)
        return y, {"inner": inner}

    return composed


def affine(p, x):
    return lax.dot_general(x, p["weight"], (((x.ndim - 1,), (0,)), ((), ()))) + p["bias"]


def batch_norm(p, x, training):
    if not training or len(x) == 1:
        mean, variance = p["state"]["mean"], p["state"]["variance"]
        return (x - mean) * lax.rsqrt(variance + 1e-5) * p["scale"] + p["bias"], p
    seen = {"mean": x.mean(0), "variance": x.var(0, ddof=1)}
    state = jax.tree.map(lambda old, new: 0.9 * old + 0.1 * new, p["state"], seen)
    return (x - x.mean(0)) * lax.rsqrt(x.var(0) + 1e-5) * p["scale"] + p["bias"], p | {"state": state}


def recurrent(p, x):
    step = lambda h, x: (jnp.tanh(x @ p["input_weight"] + h @ p["hidden_weight"] + p["bias"]),) * 2
    return lax.scan(step, jnp.zeros((len(x), WIDTH), x.dtype), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def convolve(p, x):
    y = lax.conv_general_dilated(
        x, p["weight"][::-1, ::-1], (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC")
    )
    y = lax.reduce_window(jnp.tanh(y + p["bias"]), -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return y.reshape(len(y), -1)


def stateless(function):
    return lambda p, x, training: (function(p, x), p)


DENSE = jf.Dense(WIDTH, WIDTH, jf.tanh), stateless(lambda p, x: jnp.tanh(affine(p, x)))
# Each is a layer, and its reference from `(params, x, training)` to `(output, params)`.
ON_STEPS = [
    DENSE,
    (Wrapper(DENSE[0]), DENSE[1]),
    (Gate(), stateless(lambda p, x: x / (1 + jnp.exp(-p["gate"])))),
    (jf.SkipConnection(DENSE[0], jf.add), stateless(lambda p, x: x + jnp.tanh(affine(p["layers"], x)))),
    (
        jf.LayerNorm(WIDTH, eps=0.1),
        stateless(lambda p, x: jax.nn.standardize(x, epsilon=0.1) * p["scale"] + p["bias"]),
    ),
]
ROWS_APART = [
    *ON_STEPS,
    (Doubled(WIDTH, WIDTH), stateless(lambda p, x: 2 * affine(p, x))),
    (Tied(DENSE[0]), stateless(lambda p, x: jnp.tanh(affine(p["inner"], x)) @ p["inner"]["weight"].T)),
    (lambda x: jnp.sin(x[:, ::-1]).cumsum(1), stateless(lambda p, x: jnp.sin(x[:, ::-1]).cumsum(1))),
]
ROWS_TOGETHER = [
    (Centred(WIDTH, WIDTH), stateless(lambda p, x: affine(p, x - x.mean(0)))),
    *(
        (f, stateless(lambda p, x, f=f: f(x)))
        for f in (lambda x: x / (1 + abs(x).max()), lambda x: x + 0.1 * x[::-1], lambda x: x + 1 / len(x))
    ),
]
NORMS = [
    (jf.BatchNorm(WIDTH), batch_norm),
    (Wrapper(jf.BatchNorm(WIDTH)), batch_norm),
    (Twice(jf.BatchNorm(WIDTH)), twice(batch_norm)),
]


def squared(y, t):
    return ((y - t) ** 2).mean(-1)


def surprise(y, t):
    return -jnp.take_along_axis(jax.nn.log_softmax(y), t[..., None], -1)[..., 0]


def weighted_mean(terms):
    return lambda y, t, w: (terms(y, t) * w).sum() / w.sum()


# Each is a loss, its reference of `(output, target, weights)`, and whether it takes classes and weights.
LOSSES = [
    (jf.mse, weighted_mean(squared), False, True),
    (jf.logitcrossentropy, weighted_mean(surprise), True, True),
    (
        lambda y, t, weights=None: jf.logitcrossentropy(y, t, weights=weights),
        weighted_mean(surprise),
        True,
        True,
    ),
    (
        functools.partial(jf.mse, agg=jnp.sum),
        lambda y, t, w: CLASSES * (squared(y, t) * w).sum(),
        False,
        True,
    ),
    (lambda y, t: jnp.mean((y - t) ** 2), weighted_mean(squared), False, False),
    (
        lambda y, t: jnp.sqrt(jnp.mean((y - t) ** 2)),
        lambda y, t, w: jnp.sqrt(squared(y, t).mean()),
        False,
        False,
    ),
]
# Adam's large epsilon keeps it from magnifying the rounding of gradients that are 0.
OPTIMISERS = [
    (jf.Momentum(0.01), optax.sgd(0.01, 0.9)),
    (jf.Adam(0.01, epsilon=0.01), optax.adam(0.01, eps=0.01)),
    (optax.adamw(0.01, eps=0.01, weight_decay=0.1),) * 2,
    (
        jf.OptimiserChain(optax.clip_by_global_norm(0.5), jf.Descent()),
        optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(0.1)),
    ),
]


class Job(NamedTuple):
    model: Any
    references: list[Any]
    loss: Any
    reference_loss: Any
    optimizer: Any
    reference_optimizer: Any
    # `(x, y)` or `(x, y, weights)`, in batches and whole.
    batches: Any
    whole: tuple[Any, ...]
    options: dict[str, Any]
    dtype: Any
    # Half of the run, as `epochs` or `steps`.
    length: dict[str, int]

    def init(self, seed):
        params = self.model.init(seed, self.whole[0])
        return jf.f64(params) if self.dtype == np.float64 else params

    def outputs(self, params, x, training=False):
        x, lengths = x if isinstance(x, jf.Padded) else (x, None)
        new = []
        for position, (reference, p) in enumerate(zip(self.references, params)):
            is_frozen = position in self.options.get("frozen", ())
            x, p = (
                (x[jnp.arange(len(x)), lengths - 1], p)
                if reference is None
                else reference(p, x, training and not is_frozen)
            )
            new.append(p)
        is_real = 1 if x.ndim < 3 else (jnp.arange(STEPS) < lengths[:, None])[..., None]
        return x * is_real, tuple(new)

    def weights(self, output, batch):
        x, y = batch[:2]
        weights = jnp.ones(output.shape[:-1], output.dtype)
        if len(batch) > 2:
            weights *= batch[2].reshape(-1, *[1] * (weights.ndim - 1))
        if output.ndim > 2:
            weights *= jnp.arange(STEPS) < x.lengths[:, None]
        if "class_weights" in self.options:
            weights *= jnp.array(self.options["class_weights"])[y]
        return weights

    def judge(self, params, batch, training=False):
        """The loss, with the new parameters and the batch's share: its weight, or for a sum its rows."""
        y, (output, params) = batch[1], self.outputs(params, batch[0], training)
        weights, is_sum = self.weights(output, batch), isinstance(self.loss, functools.partial)
        return self.reference_loss(output, y, weights), (params, len(y) if is_sum else weights.sum())

    def train(self, params, seed):
        """The parameters that the run stands for, its last ones, and its history, after `length` twice."""
        options, frozen = self.options, self.options.get("frozen", ())
        learns = tuple(
            jax.tree.map_with_path(lambda path, _, i=i: i not in frozen and "state" not in str(path), p)
            for i, p in enumerate(params)
        )

        @jax.jit
        def step(params, state, batch):
            batch = options["augment"](batch, None) if "augment" in options else batch
            figures = {"error": self.error(self.outputs(params, batch[0], True)[0], batch)} if records else {}
            (loss, (params, weight)), grads = jax.value_and_grad(self.judge, has_aux=True)(
                params, batch, True
            )
            grads = jax.tree.map(lambda learns, grad: grad * learns, learns, grads)
            figures["loss"] = loss, weight
            if records:
                figures["grad_norm"] = jnp.sqrt(sum((g**2).sum() for g in jax.tree.leaves(grads))), weight
            updates, state = self.reference_optimizer.update(grads, state, params)
            return jax.tree.map(lambda learns, p, u: p + u * learns, learns, params, updates), state, figures

        def averaged():
            shares = options["ema"] ** np.arange(len(path))[::-1] if "ema" in options else None
            mean = lambda *arrays: np.average(arrays, 0, shares).astype(self.dtype)
            return path[-1] if shares is None else jax.tree.map(mean, *path)

        def end_row():
            for name in row[0]:
                values, weights = np.array([figures[name] for figures in row]).T
                history[name].append(np.average(values, weights=weights))
            history["val_loss"].append(validate(averaged(), self.whole)[0])
            if "steps" in self.length or "every" in options:
                history["step"].append(len(path))
            row.clear()

        records, validate, is_loader = "record" in options, jax.jit(self.judge), hasattr(self.batches, "rows")
        state, history, path, row = (
            self.reference_optimizer.init(params),
            collections.defaultdict(list),
            [],
            [],
        )
        per_epoch = len(list(self.batches))
        epochs = (self.batches.batches(epoch, seed) if is_loader else self.batches for epoch in range(99))
        steps = 2 * self.length.get("steps", per_epoch)
        for batch in itertools.islice(itertools.chain.from_iterable(epochs), steps):
            params, state, figures = step(params, state, batch)
            path.append(params)
            row.append(figures)
            if len(path) % options.get("every", per_epoch) == 0 or len(path) == steps:
                end_row()
        return averaged(), params, {name: np.array(values) for name, values in history.items()}

    def error(self, output, batch):
        """The recorded metric and its weight, in which class weights have no part."""
        weights = self._replace(options={}).weights(output, batch)
        return size(output, batch[1], weights), weights.sum()


def size(output, y, weights=None):
    """A metric that is no mean, as far as a trace can show."""
    return jnp.average(abs(output).max(-1), weights=weights)


def stretched(batch, key):
    return jax.tree.map(lambda a: 1.5 * a + 0.1 if a.dtype.kind == "f" else a, batch[0]), *batch[1:]


class Stream:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def draw(seed):
    rng = np.random.default_rng(seed)
    pick = lambda choices: choices[rng.integers(len(choices))]
    dtype, rows, options = np.float64 if seed % 5 == 4 else np.float32, int(rng.integers(20, 40)), {}
    normal = lambda *shape: rng.normal(size=shape).astype(dtype)
    kind = ("table", "images", "sequences", "table", "steps", "tokens")[seed % 6]
    lengths = rng.integers(1, STEPS + 1, rows)
    if kind == "table":
        x, layers = normal(rows, WIDTH), [DENSE]
    elif kind == "images":
        front = jf.Chain(jf.Conv((2, 2), 2, 1, jf.tanh), jf.MaxPool((2, 2)), jf.flatten)
        x, layers = normal(rows, 5, 5, 2), [(front, stateless(lambda p, x: convolve(p[0], x)))]
    elif kind == "tokens":
        x, layers = (
            rng.integers(0, 7, rows),
            [(jf.Embedding(7, WIDTH), stateless(lambda p, x: p["weight"][x]))],
        )
    else:
        x = jf.Padded(normal(rows, STEPS, WIDTH), lengths)
        layers = [(pick([lambda a: a, Wrapper])(jf.RNN(WIDTH, WIDTH)), stateless(recurrent)), pick(ON_STEPS)]
        layers += [(jf.last_step, None)] * (kind == "sequences")
    extra = pick([ROWS_APART, ROWS_APART, ROWS_TOGETHER, NORMS])
    layers += [pick(ON_STEPS)] if kind == "steps" else [pick(ROWS_APART), pick(extra)]
    layers.append((jf.Dense(WIDTH, CLASSES), stateless(affine)))

    loss, reference_loss, takes_classes, takes_weights = pick(LOSSES[:4] if kind == "steps" else LOSSES)
    samples = (rows, STEPS) if kind == "steps" else (rows,)
    whole = x, rng.integers(0, CLASSES, samples) if takes_classes else normal(*samples, CLASSES)
    if takes_weights and rng.random() < 0.5:
        whole += (rng.uniform(0.8, 1.4, rows).astype(dtype) * (np.arange(rows) % 9 != 3),)
    if takes_classes and rng.random() < 0.5:
        options["class_weights"] = [1.0, 1.25, 0.75]
    if rng.random() < 0.3:
        options["frozen"] = [int(rng.integers(len(layers) - 1))]
    # With microbatches a BatchNorm has another meaning.
    if rng.random() < 0.3 and extra is not NORMS:
        options["microbatch"] = int(rng.integers(1, 7))
    loader = jf.DataLoader(whole, pick([rows, 8, 11, 12]), shuffle=rng.random() < 0.5)
    batches = pick([lambda loader: loader] * 2 + [list, lambda loader: Stream(list(loader))])(loader)
    model = jf.Chain(*(layer for layer, _ in layers))
    optimisers = pick(OPTIMISERS)
    more = {
        "every": int(rng.integers(1, 5)),
        "ema": 0.7,
        "augment": stretched,
        "record": ["grad_norm", {"error": size}],
    }
    options |= {name: value for name, value in more.items() if rng.random() < 0.4}
    length = pick([{"epochs": 1}, {"steps": int(rng.integers(1, 6))}])
    references = [reference for _, reference in layers]
    return Job(model, references, loss, reference_loss, *optimisers, batches, whole, options, dtype, length)
