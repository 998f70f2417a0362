"""The net, the optimiser and the stopping rule for data of a given size.

Each follows from sizes that are rounded up, so that the folds of a search share one compiled program.
"""

from typing import Any, NamedTuple

import jaxflux as jf

# Levenberg-Marquardt takes up to so many target values, and a net of up to so many weights.
_MOST_VALUES, _MOST_WEIGHTS = 8192, 500
_WIDTHS = 32, 24, 20, 16, 12, 10, 8
# With fewer rows, none can be spared to judge by, and a penalty holds the net back in their place.
_FEWEST_TO_VALIDATE = 2000
# Up to so many rows, a net can't tell idle inputs from the others in one fit.
_MOST_TO_REFIT, _REFITS = 1024, 2
_STEPS, _MOST_STEPS = 3000, 300_000


class Recipe(NamedTuple):
    """`batch_size` None is all rows. `options` are those of `jf.train`; `patience` needs validation.

    The net is fitted again so many times, as `refits` says, with the inputs that it used least scaled down.
    """

    net: Any
    optimizer: Any
    epochs: int
    batch_size: int | None
    options: dict[str, Any]
    refits: int = 0


def rounded_up(rows: int, digits: int = 4) -> int:
    """The next number of so many binary digits, and at least 64."""
    unit = 1 << max(0, rows.bit_length() - digits)
    return max(64, -(-rows // unit) * unit)


def _net(inputs: int, hidden: tuple[int, ...], outputs: int, activation: Any) -> jf.Chain:
    sizes = inputs, *hidden
    return jf.Chain(
        *(jf.Dense(a, b, activation) for a, b in zip(sizes, hidden)), jf.Dense(sizes[-1], outputs)
    )


def _weights(*sizes: int) -> int:
    return sum((a + 1) * b for a, b in zip(sizes, sizes[1:]))


def recipe_for(rows: int, inputs: int, outputs: int, is_regression: bool, given: dict[str, Any]) -> Recipe:
    """`given` has the estimator's settings, where None leaves the choice to the data's size."""
    rows, net, hidden, optimizer = rounded_up(rows), given["model"], given["hidden"], given["optimizer"]
    hidden = (hidden,) if isinstance(hidden, int) else hidden
    is_affordable = lambda weights: weights <= _MOST_WEIGHTS and rows * outputs <= _MOST_VALUES
    fits = [width for width in _WIDTHS if is_affordable(_weights(inputs, width, width, outputs))]
    fits = [width for width in fits if width >= min(outputs, 16)]
    if optimizer is None and is_regression and net is None and given["batch_size"] is None:
        may_solve = bool(fits) if hidden is None else is_affordable(_weights(inputs, *hidden, outputs))
        optimizer = jf.LevenbergMarquardt("auto") if may_solve else None
    if isinstance(optimizer, jf.LevenbergMarquardt):
        # Beyond about one weight for each target value, a wider net only takes longer.
        useful = [width for width in fits if _weights(inputs, width, width, outputs) <= rows * outputs]
        width = (useful or fits[-1:] or [16])[0]
        net = (
            _net(inputs, (width, width) if hidden is None else tuple(hidden), outputs, jf.tanh)
            if net is None
            else net
        )
        refits = _REFITS * (given["optimizer"] is None and inputs > 1 and rows <= _MOST_TO_REFIT)
        recipe = Recipe(net, optimizer, 200, None, {"tolerance": 1e-3}, refits)
    else:
        activation = jf.swish if is_regression else jf.relu
        net = (
            _net(inputs, (128, 128) if hidden is None else tuple(hidden), outputs, activation)
            if net is None
            else net
        )
        batch_size = given["batch_size"] or (
            64 if rows < _FEWEST_TO_VALIDATE else 128 if rows < 50_000 else 256
        )
        per_epoch = -(-rows // batch_size)
        if rows < _FEWEST_TO_VALIDATE:
            optimizer = optimizer or jf.OptimiserChain(jf.WeightDecay(0.5 / rows), jf.Adam(0.003))
            recipe = Recipe(
                net, optimizer, -(-_STEPS // per_epoch), batch_size, {"plateau": jf.Plateau(0.3, 10)}
            )
        else:
            waiting = max(2, min(10, 1000 // per_epoch))
            options = {"patience": 3 * waiting, "plateau": jf.Plateau(0.3, waiting, threshold=0.01)}
            recipe = Recipe(
                net,
                optimizer or jf.Adam(0.003),
                min(1000, max(20, _MOST_STEPS // per_epoch)),
                batch_size,
                options,
            )
    stopping = {name: given[name] for name in ("patience", "tolerance") if given[name] is not None}
    if given["epochs"] is not None:
        # A number of epochs is a stopping rule of its own.
        options = {name: value for name, value in recipe.options.items() if name == "plateau"}
        recipe = recipe._replace(epochs=given["epochs"], options=options)
    return recipe._replace(
        batch_size=given["batch_size"] or recipe.batch_size, options=recipe.options | stopping
    )
