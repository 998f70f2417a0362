"""A network that solves a damped oscillator without data: u'' + u' + 9.25 u = 0, u(0) = 1, u'(0) = -0.5."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxflux as jf


def main() -> dict[str, float]:
    model = jf.Chain(jf.Dense(1, 16, jf.tanh), jf.Dense(16, 16, jf.tanh), jf.Dense(16, 1))

    def objective(params: Any, batch: None, key: jax.Array) -> jax.Array:
        u = lambda t: model(params, t[None])[0]
        du = jax.grad(u)
        residual = jax.vmap(lambda t: jax.grad(du)(t) + du(t) + 9.25 * u(t))(np.linspace(0, 3, 64))
        start = jnp.zeros(())
        return (residual**2).mean() / 10 + (u(start) - 1) ** 2 + (du(start) + 0.5) ** 2

    run = jf.minimize(
        objective, model.init(0), optax.adam(optax.cosine_decay_schedule(0.02, 5000)), epochs=5000
    )

    t = np.linspace(0, 3, 301)[:, None]
    exact = np.exp(-t / 2) * np.cos(3 * t)
    return {"largest_error": float(np.abs(model(run.params, t) - exact).max())}


if __name__ == "__main__":
    print(main())
