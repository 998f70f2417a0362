"""Figures of training runs, fits, classifiers and networks, drawn with matplotlib.

Each function draws on `ax`, or on a new pyplot figure, and returns the axes. None changes a setting.
"""

from .classes import confusion_matrix, decision_boundary, points
from .curves import history
from .diagram import network
from .fits import parity, residuals

__all__ = ["confusion_matrix", "decision_boundary", "history", "network", "parity", "points", "residuals"]
