"""A variational autoencoder, which learns a cloud of points that lies near a plane in six dimensions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxflux as jf

NOISE, EPOCHS = 0.3, 60


class VAE(jf.Composite):
    encoder: jf.Layer
    decoder: jf.Layer

    def compose(self, layers: Any, x: Any) -> Any:
        mean, log_variance = jnp.split(layers.encoder(x), 2, axis=-1)
        noise = jax.random.normal(layers.next_key(), mean.shape) if layers.training else 0
        divergence = (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum(-1) / 2
        return layers.decoder(mean + jnp.exp(log_variance / 2) * noise), divergence


def main() -> dict[str, float]:
    rng = np.random.default_rng(0)
    plane = rng.normal(size=(2, 6)) / 2
    x = rng.normal(size=(4000, 2)) @ plane + NOISE * rng.normal(size=(4000, 6))
    model = VAE(jf.Chain(jf.Dense(6, 32, jf.tanh), jf.Dense(32, 4)), jf.Dense(2, 6))

    def negative_elbo(params: Any, x: Any, key: jax.Array) -> dict[str, jax.Array]:
        (rebuilt, divergence), _ = model.apply(params, x, training=True, key=key)
        misfit = -jax.scipy.stats.norm.logpdf(x, rebuilt, NOISE).sum(-1)
        return {"misfit": misfit.mean(), "divergence": divergence.mean()}

    data = jf.DataLoader(x, batch_size=100, shuffle=True)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, EPOCHS * len(data)))
    run = jf.minimize(negative_elbo, model.init(0), optimizer, data, epochs=EPOCHS)
    print(run.to_frame().tail(3))

    # The cloud is Gaussian, so the loss of a perfect model is known.
    covariance = plane.T @ plane + NOISE**2 * np.eye(6)
    perfect = (np.linalg.slogdet(2 * np.pi * covariance)[1] + (x @ np.linalg.inv(covariance) * x).sum(1)) / 2
    drawn = np.asarray(model.decoder(run.params["decoder"], rng.normal(size=(20_000, 2))))
    return {
        "nats_from_perfect": float(abs(run.history["loss"][-1] - perfect.mean())),
        "covariance_error": float(np.abs(np.cov(drawn.T) - plane.T @ plane).max()),
    }


if __name__ == "__main__":
    print(main())
