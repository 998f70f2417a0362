"""An LSTM that learns to predict the next character of Python's built-in help, and then writes some."""

from pydoc_data.topics import topics
from typing import Any

import numpy as np
import optax

import jaxflux as jf

WINDOW, EPOCHS = 32, 4


def help_text() -> str:
    """Each paragraph once, so that none can be in both the training and the test part."""
    paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.lower().split("\n\n"))
    return " ".join(dict.fromkeys(paragraphs))


def main() -> dict[str, Any]:
    alphabet, text = np.unique(list(help_text()[: 3000 * (WINDOW + 1)]), return_inverse=True)
    windows = text.reshape(-1, WINDOW + 1)
    training, test = jf.datasets.split((windows[:, :-1], windows[:, 1:]), 0.1)

    model = jf.Chain(jf.Embedding(len(alphabet), 16), jf.LSTM(16, 64), jf.Dense(64, len(alphabet)))
    data = jf.DataLoader(training, batch_size=20, shuffle=True)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, EPOCHS * len(data)))
    run = jf.train(
        model, model.init(0), jf.logitcrossentropy, data, optimizer, epochs=EPOCHS, validation=test
    )

    rng, written = np.random.default_rng(0), list(test[0][0])
    for _ in range(100):
        logits = np.asarray(model(run.params, written[-WINDOW:]))[-1]
        written.append(np.argmax(logits / 0.5 + rng.gumbel(size=len(alphabet))))  # a draw at temperature 0.5
    return {
        "bits_per_character": float(run.history["val_loss"][-1] / np.log(2)),
        "sample": "".join(alphabet[written[WINDOW:]]),
    }


if __name__ == "__main__":
    print(main())
