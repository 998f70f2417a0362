"""A character GPT with tied embeddings, which learns to spell words backwards, as in `face>ecaf.`"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

import jaxflux as jf

ALPHABET, WIDTH, STEPS = "abcdefgh>.", 32, 300


class GPT(jf.Composite):
    embed: jf.Layer
    places: jf.Layer
    branches: tuple[jf.Layer, ...]
    norm: jf.Layer

    def compose(self, layers: Any, tokens: Any) -> Any:
        x = layers.embed(tokens) + layers.places(jnp.arange(tokens.shape[1])[None])
        for branch in layers.branches:
            x = x + branch(x)
        return layers.norm(x) @ layers.embed.params["weight"].T


def main() -> dict[str, Any]:
    words = np.random.default_rng(0).permutation(8**4)[:, None] // 8 ** np.arange(4) % 8
    lines = ["".join(ALPHABET[letter] for letter in word) for word in words]
    text = np.array([[ALPHABET.index(letter) for letter in f"{line}>{line[::-1]}."] for line in lines])
    seen, unseen = text[:3200], text[3200:]

    norm, small = jf.LayerNorm(WIDTH), jf.truncated_normal(std=0.1)
    attend = jf.Chain(norm, jf.MultiHeadAttention(WIDTH, nheads=4, causal=True, return_weights=False))
    think = jf.Chain(norm, jf.Dense(WIDTH, 2 * WIDTH, jf.gelu), jf.Dense(2 * WIDTH, WIDTH))
    embed, places = (jf.Embedding(size, WIDTH, init=small) for size in (len(ALPHABET), text.shape[1]))
    model = GPT(embed, places, (attend, think), norm)

    data = jf.DataLoader((seen[:, :-1], seen[:, 1:]), batch_size=32, shuffle=True)
    optimizer = optax.adam(optax.cosine_onecycle_schedule(STEPS, 0.01))
    run = jf.train(model, model.init(0), jf.logitcrossentropy, data, optimizer, steps=STEPS, every=50)
    for step, loss in zip(run.history["step"], run.history["loss"]):
        print(f"step {step}: loss {loss:.3f}")

    endings = jf.generate(model, run, unseen[:, :5], 5, key=0, temperature=0.5, top_k=3)
    return {
        "loss": float(run.history["loss"][-1]),
        "spelt_right": float((endings == unseen[:, 5:]).all(-1).mean()),
        "sample": "".join(ALPHABET[token] for token in [*unseen[0, :5], *endings[0]]),
    }


if __name__ == "__main__":
    print(main())
