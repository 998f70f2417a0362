"""A denoising diffusion model, which learns to draw points on a ring, and samples with averaged weights."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxflux as jf

LEVELS, SAMPLES = 100, 4000


def noise_angle(level: Any) -> Any:
    """A point at this level is `cos(angle) * clean + sin(angle) * noise`."""
    return (level / LEVELS) ** 2 * jnp.pi / 2


def add_noise(clean: jax.Array, key: jax.Array) -> Any:
    """The inputs, and as the target the way in which a noisy point moves as its level grows."""
    for_level, for_noise = jax.random.split(key)
    level = jax.random.uniform(for_level, (len(clean), 1), maxval=LEVELS)
    noise, angle = jax.random.normal(for_noise, clean.shape), noise_angle(level)
    noisy = jnp.cos(angle) * clean + jnp.sin(angle) * noise
    return jnp.hstack([noisy, level / LEVELS]), jnp.cos(angle) * noise - jnp.sin(angle) * clean


def sample(model: jf.Layer, params: Any) -> np.ndarray:
    def denoise(done: Any, x: jax.Array) -> jax.Array:
        level = LEVELS - done
        way = model(params, jnp.hstack([x, jnp.full((len(x), 1), level / LEVELS)]))
        turn = noise_angle(level) - noise_angle(level - 1)
        return jnp.cos(turn) * x - jnp.sin(turn) * way

    return np.asarray(
        jax.lax.fori_loop(0, LEVELS, denoise, jax.random.normal(jax.random.key(1), (SAMPLES, 2)))
    )


def main() -> dict[str, float]:
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 8192)
    data = jf.DataLoader(np.stack([np.cos(angles), np.sin(angles)], 1), batch_size=256, shuffle=True)
    model = jf.Chain(jf.Dense(3, 64, jf.gelu), *[jf.Dense(64, 64, jf.gelu)] * 2, jf.Dense(64, 2))
    loss = lambda params, batch, key: jf.mse(model(params, batch[0]), batch[1])
    run = jf.minimize(loss, model.init(0), jf.Adam(0.005), data, steps=6000, augment=add_noise, ema=0.995)

    averaged, last = sample(model, run.ema_params), sample(model, run.params)
    eighths = np.histogram(np.arctan2(*averaged.T), 8, (-np.pi, np.pi))[0] / SAMPLES
    return {
        "off_the_ring": float(abs(np.hypot(*averaged.T) - 1).mean()),
        "without_averaging": float(abs(np.hypot(*last.T) - 1).mean()),
        "emptiest_eighth": float(eighths.min()),
    }


if __name__ == "__main__":
    print(main())
