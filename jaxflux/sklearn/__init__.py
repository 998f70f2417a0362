"""Neural networks as scikit-learn estimators, which take a raw table and export to a simulator.

They need `pip install "jaxflux[sklearn]"`. `recipes.py` chooses the net and how to train it.
"""

from .estimators import Classifier, Regressor

__all__ = ["Classifier", "Regressor"]
