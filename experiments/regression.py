"""The smallest network, `Dense(1, 1)`, is a straight line: fit it to seven points."""

from functools import partial

import jax.numpy as jnp
import numpy as np

import jaxflux as jf

from .runner import Epochs, Metrics, Report, Seed, experiment, main

X = np.array([[0.8], [2.0], [2.4], [0.0], [1.5], [3.0], [4.0]])
Y = np.array([[1.0], [3.0], [2.0], [0.5], [2.0], [2.5], [1.5]])


@experiment()
def run(report: Report, *, seed: Seed = 0, epochs: Epochs = 100) -> Metrics:
    """Fit a line to seven points by the article's recipe, then train on until it is the best line."""
    model = jf.Dense(1, 1)
    sum_of_squares = partial(jf.mse, agg=jnp.sum)

    # Adam moves a parameter by at most about 0.001 a step, so the article's 700 steps end on the way.
    one_by_one = jf.DataLoader((X, Y), batch_size=1)
    article = jf.train(model, model.init(seed), sum_of_squares, one_by_one, jf.Adam(), epochs=epochs)

    # The loss is a bowl, and plain descent on all points at once reaches its bottom.
    converged = jf.train(model, article.params, sum_of_squares, (X, Y), jf.Descent(0.01), epochs=1000)

    ax, ends = report.axes("lines", size=(6.5, 4.5)), np.array([[0.0], [5.0]])
    ax.scatter(X, Y, color="black", zorder=3, label="points")
    ax.plot(ends, model(article.params, ends), "--", label=f"after {epochs} epochs of Adam")
    ax.plot(ends, model(converged.params, ends), label="converged")
    ax.set(xlabel="x", ylabel="y")
    ax.legend()

    return {
        "article_loss": sum_of_squares(model(article.params, X), Y),
        "slope": converged.params["weight"][0, 0],
        "intercept": converged.params["bias"][0],
        "loss": sum_of_squares(model(converged.params, X), Y),
    }


if __name__ == "__main__":
    main(run)
