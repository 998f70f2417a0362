"""A small transformer that learns to sort six digits."""

import numpy as np
import optax

import jaxflux as jf

WIDTH, EPOCHS = 32, 4


def residual(*layers: jf.Layer) -> jf.Layer:
    return jf.SkipConnection(jf.Chain(jf.LayerNorm(WIDTH), *layers), jf.add)


def main() -> dict[str, float]:
    numbers = np.random.default_rng(0).choice(10**6, 9000, replace=False)
    digits = numbers[:, None] // 10 ** np.arange(6) % 10
    training, (x_test, y_test) = jf.datasets.split((digits, np.sort(digits)), 1000)

    block = jf.Chain(
        residual(jf.MultiHeadAttention(WIDTH, nheads=4, return_weights=False)),
        residual(jf.Dense(WIDTH, 2 * WIDTH, jf.relu), jf.Dense(2 * WIDTH, WIDTH)),
    )
    model = jf.Chain(jf.Embedding(10, WIDTH), jf.add_positions, block, block, jf.Dense(WIDTH, 10))
    data = jf.DataLoader(training, batch_size=40, shuffle=True)
    optimizer = optax.adam(optax.cosine_onecycle_schedule(EPOCHS * len(data), 0.01))
    run = jf.train(model, model.init(0), jf.logitcrossentropy, data, optimizer, epochs=EPOCHS)

    answers = jf.predict(model, run.params, x_test).argmax(-1)
    return {"wholly_sorted": float((answers == y_test).all(-1).mean())}


if __name__ == "__main__":
    print(main())
