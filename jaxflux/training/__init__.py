"""What a training run means. How it is made fast is the business of runtime/.

`train` and `minimize` (api.py) describe a job (job.py), by way of supervised.py and general.py. run.py drives
it from the host, in dispatches of the compiled loop (loop/), which repeats the one step (step.py) over
batches from a feed (feeds/).
"""

from ..data.loader import DataLoader
from ..data.per_host import per_host
from ..results import STOP, DivergenceError, Run
from ..runtime.hosts import HostError
from .api import minimize, train, train_step
from .callbacks import throttle
from .loop.control import Plateau
from .many import Runs, minimize_many, train_many
from .objective import Step
from .tensorboard import TensorBoard

__all__ = [
    "STOP",
    "DataLoader",
    "DivergenceError",
    "HostError",
    "Plateau",
    "Run",
    "Runs",
    "Step",
    "TensorBoard",
    "minimize",
    "minimize_many",
    "per_host",
    "throttle",
    "train",
    "train_many",
    "train_step",
]
