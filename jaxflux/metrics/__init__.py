"""Figures that judge predictions: `accuracy`, `r2`, `rmse`, scikit-learn's, and any function of yours."""

from .accuracy import accuracy
from .regression import r2, rmse

__all__ = ["accuracy", "r2", "rmse"]
