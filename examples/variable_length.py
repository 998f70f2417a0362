"""An LSTM that tells whether a sequence of 1 to 20 tokens holds more ones than twos."""

import numpy as np

import jaxflux as jf


def main() -> dict[str, float]:
    rng = np.random.default_rng(0)
    sequences = [rng.integers(0, 4, length) for length in rng.integers(1, 21, 2500)]
    labels = np.array([np.sum(tokens == 1) > np.sum(tokens == 2) for tokens in sequences], int)
    training, test = jf.datasets.split((jf.pad_sequences(sequences), labels), 500)

    model = jf.Chain(jf.Embedding(4, 8), jf.LSTM(8, 16), jf.last_step, jf.Dense(16, 2))
    data = jf.DataLoader(training, batch_size=50, shuffle=True)
    run = jf.train(model, model.init(0), jf.logitcrossentropy, data, jf.Adam(0.01), epochs=10)
    return jf.evaluate(model, run.params, test, [jf.accuracy])


if __name__ == "__main__":
    print(main())
