"""A neural ODE, which learns a damped pendulum's equation from where it is one second later."""

from typing import Any

import jax
import numpy as np
import optax

import jaxflux as jf

EPOCHS = 1000


class Flow(jf.Composite):
    """Follows `dx/dt = slope(x)` for one second, by Runge and Kutta's method of order four."""

    slope: Any
    steps: int = 4

    def compose(self, layers: Any, x: Any) -> Any:
        def step(_: int, x: jax.Array) -> jax.Array:
            a = layers.slope(x)
            b = layers.slope(x + a / (2 * self.steps))
            c = layers.slope(x + b / (2 * self.steps))
            d = layers.slope(x + c / self.steps)
            return x + (a + 2 * b + 2 * c + d) / (6 * self.steps)

        return jax.lax.fori_loop(0, self.steps, step, x)


def pendulum(x: Any) -> jax.Array:
    angle, speed = x[:, :1], x[:, 1:]
    return jf.vcat(speed, -jax.numpy.sin(angle) - 0.2 * speed)


def main() -> dict[str, float]:
    rng = np.random.default_rng(0)
    starts, truth = rng.uniform(-2, 2, (128, 2)), Flow(pendulum, steps=100)
    ends = truth(truth.init(0), starts)

    model = Flow(jf.Chain(jf.Dense(2, 32, jf.tanh), jf.Dense(32, 2)))
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, EPOCHS))
    run = jf.train(model, model.init(0), jf.mse, (starts, ends), optimizer, epochs=EPOCHS)

    # The network never saw a slope, only where the slopes lead.
    x = rng.uniform(-1.5, 1.5, (500, 2))
    return {"slope_error": float(np.abs(model.slope(run.params["slope"], x) - pendulum(x)).max())}


if __name__ == "__main__":
    print(main())
