"""Figures of training runs, classifiers and networks, drawn with matplotlib.

Each function draws on `ax`, or on a new pyplot figure, and returns the axes. None changes a setting.
"""

from .classes import confusion_matrix, decision_boundary, points
from .curves import history
from .diagram import network

__all__ = ["confusion_matrix", "decision_boundary", "history", "network", "points"]
