"""What every figure needs: axes to draw on, and users' text shown as it is."""

from matplotlib.axes import Axes


def axes_or_new(ax: Axes | None, size: tuple[float, float] | None = None) -> Axes:
    if ax is not None:
        return ax
    # Only a figure of our own needs pyplot, and with it a backend.
    from matplotlib import pyplot

    return pyplot.subplots(figsize=size, layout="constrained")[1]


def literal(text: object) -> str:
    """Keeps matplotlib from reading a label such as "$5 to $10" as a formula."""
    return str(text).replace("$", r"\$")
