"""A residual CNN with BatchNorm that reads over 99% of the MNIST test images correctly."""

import optax

import jaxflux as jf

EPOCHS, BATCH_SIZE = 2, 100


def convolution(size: int, inputs: int, outputs: int, stride: int = 1) -> jf.Chain:
    conv = jf.Conv((size, size), inputs, outputs, pad=jf.SamePad(), stride=stride, bias=False)
    return jf.Chain(conv, jf.BatchNorm(outputs, jf.relu))


def main() -> dict[str, float]:
    x, y = jf.datasets.mnist("train")
    model = jf.Chain(
        # Two strides bring 28 pixels down to 7, where the residual block is cheap.
        convolution(5, 1, 16, stride=2),
        convolution(3, 16, 24, stride=2),
        jf.SkipConnection(jf.Chain(convolution(3, 24, 24), convolution(3, 24, 24)), jf.add),
        jf.flatten,
        jf.Dense(jf.auto, 96, bias=False),
        jf.BatchNorm(96, jf.relu),
        jf.Dense(96, 10),
    )
    targets = jf.label_smoothing(jf.onehotbatch(y, range(10)), 0.1)
    data = jf.DataLoader((x, targets), batch_size=BATCH_SIZE, shuffle=True)
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(EPOCHS * len(data), 0.01), weight_decay=0.05)
    run = jf.train(model, model.init(0, x[:1]), jf.logitcrossentropy, data, optimizer, epochs=EPOCHS)
    return jf.evaluate(model, run.params, jf.datasets.mnist("test"), [jf.accuracy])


if __name__ == "__main__":
    print(main())
