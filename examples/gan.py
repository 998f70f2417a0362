"""A GAN that learns to draw from a correlated Gaussian: two optimisers over one tree of parameters."""

from typing import Any

import jax
import numpy as np
import optax

import jaxflux as jf

MEAN, COVARIANCE = np.array([1.0, -1.0]), np.array([[1.0, 0.6], [0.6, 0.5]])
STEPS, BATCH_SIZE = 3000, 128

generator = jf.Chain(jf.Dense(4, 16, jf.tanh), jf.Dense(16, 2))
critic = jf.Chain(jf.Dense(2, 32, jf.tanh), jf.Dense(32, 32, jf.tanh), jf.Dense(32, 1))


def draw(params: Any, key: jax.Array, count: int = BATCH_SIZE) -> jax.Array:
    return generator(params["generator"], jax.random.normal(key, (count, 4)))


def verdict_loss(params: Any, x: jax.Array, is_real: bool) -> jax.Array:
    return jf.logitbinarycrossentropy(critic(params["critic"], x), np.full((len(x), 1), is_real))


def critic_loss(params: Any, real: jax.Array, key: jax.Array) -> jax.Array:
    return verdict_loss(params, real, True) + verdict_loss(params, draw(params, key), False)


def generator_loss(params: Any, real: jax.Array, key: jax.Array) -> jax.Array:
    return verdict_loss(params, draw(params, key), True)


def main() -> dict[str, float]:
    params = {"generator": generator.init(0), "critic": critic.init(1)}
    adam = lambda rate: optax.adam(optax.cosine_decay_schedule(rate, STEPS), b1=0.5)
    init_critic, critic_step = jf.train_step(critic_loss, adam(0.005), frozen=["generator"])
    init_generator, generator_step = jf.train_step(generator_loss, adam(0.001), frozen=["critic"])
    states = init_critic(params), init_generator(params)

    @jax.jit
    def step(params: Any, states: Any, real: jax.Array, number: int) -> tuple[Any, Any]:
        critic_key, generator_key = jax.random.split(jax.random.key(number))
        params, critic_state, _ = critic_step(params, states[0], real, critic_key)
        params, generator_state, _ = generator_step(params, states[1], real, generator_key)
        return params, (critic_state, generator_state)

    batches = np.random.default_rng(0).multivariate_normal(MEAN, COVARIANCE, (STEPS, BATCH_SIZE))
    for number, real in enumerate(batches):
        params, states = step(params, states, real, number)

    fakes = np.asarray(draw(params, jax.random.key(STEPS), 20_000))
    return {
        "mean_error": float(np.abs(fakes.mean(0) - MEAN).max()),
        "covariance_error": float(np.abs(np.cov(fakes.T) - COVARIANCE).max()),
    }


if __name__ == "__main__":
    print(main())
