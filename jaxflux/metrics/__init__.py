"""Figures that judge predictions: `accuracy`, scikit-learn's, and any function of yours."""

from .accuracy import accuracy

__all__ = ["accuracy"]
