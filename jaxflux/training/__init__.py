"""Training and prediction.

`train` and `minimize` (api.py) describe a job; engine.py drives it from the host, in dispatches of the
compiled loop (loop.py), which repeats the one step (step.py) over batches from a feed (feeds.py).
"""

from ..data.loader import DataLoader
from .api import minimize, train
from .callbacks import throttle
from .control import Plateau
from .many import Runs, train_many
from .prediction import evaluate, predict
from .run import STOP, DivergenceError, Run
from .step import Step, train_step

__all__ = [
    "STOP",
    "DataLoader",
    "DivergenceError",
    "Plateau",
    "Run",
    "Runs",
    "Step",
    "evaluate",
    "minimize",
    "predict",
    "throttle",
    "train",
    "train_many",
    "train_step",
]
