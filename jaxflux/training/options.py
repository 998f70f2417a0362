"""What all the ways to train have in common: where they start, and their options."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from ..arrays import Tree, check_count
from ..columns.records import Names
from ..runtime.placement import Placement
from .augmenting import Augment
from .loop.control import Control, Plateau
from .recording import recorded


class Start(NamedTuple):
    """With an array of seeds, and perhaps of rates, there are as many members, each shaped like `params`.

    `home` is where the user wants the job to run.
    """

    params: Tree
    home: Placement
    seed: Any
    rates: Any = None
    names: Names | None = None

    @property
    def members(self) -> int | None:
        return len(self.seed) if np.ndim(self.seed) else None


@dataclasses.dataclass
class Options:
    """`train` describes each. Exactly one of `epochs` and `steps` is None once they have been checked."""

    epochs: int | None = None
    steps: int | None = None
    every: int | None = None
    validation: Any = None
    metrics: Any = ()
    record: Any = ()
    frozen: Any = ()
    patience: int | None = None
    tolerance: float | None = None
    plateau: Plateau | None = None
    augment: Any = None
    ema: float | None = None
    microbatch: int | None = None
    compute_dtype: Any = None
    devices: Any = None
    shard_params: bool = False

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> Self:
        return cls(**{field.name: arguments[field.name] for field in dataclasses.fields(cls)})

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise ValueError("pass epochs= or steps=, but not both: each says how long to train")
        if self.epochs is None and self.steps is None:
            self.epochs = 1
        for name, least in ("epochs", 0), ("steps", 0), ("every", 1), ("microbatch", 1):
            if (count := getattr(self, name)) is not None:
                check_count(name, count, least)
                setattr(self, name, int(count))
        self.control = Control(self.patience, self.plateau, self.tolerance)
        if self.ema is not None:
            if not (isinstance(self.ema, numbers.Real) and 0 <= self.ema < 1):
                raise ValueError(f"ema must be a decay from 0 to below 1, such as 0.999, but is {self.ema!r}")
            self.ema = float(self.ema)
        several = isinstance(self.augment, list | tuple)
        functions = () if self.augment is None else tuple(self.augment) if several else (self.augment,)
        if not all(map(callable, functions)):
            raise TypeError(f"augment takes functions f(batch, key), but got {self.augment!r}")
        self.augment, self.recorded = Augment(functions), recorded(self.record)
        if self.validation is None and self.metrics:
            raise ValueError(
                "metrics= needs data to judge by: pass validation=(x, y), or name the metrics in record= to "
                "follow them on the training batches"
            )
        if self.validation is None and self.patience is not None:
            raise ValueError("patience= needs data to judge by: pass validation=(x, y)")
        if not isinstance(self.shard_params, bool | np.bool_):
            raise TypeError(
                f"shard_params must be True or False, but is {self.shard_params!r}. To choose how the "
                "parameters are split, put them there with jax.device_put"
            )
        dtype = self.compute_dtype
        if dtype is not None and jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float32, jnp.float64):
            raise ValueError(
                f"compute_dtype must be bfloat16, float32 or float64, not {jnp.dtype(dtype)}: "
                "in float16 small gradients vanish"
            )

    @property
    def length(self) -> int:
        """In steps or in epochs."""
        return self.steps or self.epochs or 0

    @property
    def widens(self) -> bool:
        return self.compute_dtype is not None and jnp.dtype(self.compute_dtype) == jnp.float64

    @property
    def mixed_dtype(self) -> str | None:
        """What the parameters are cast to in each step. For float64 they have been widened for good."""
        return None if self.compute_dtype is None or self.widens else jnp.dtype(self.compute_dtype).name
