"""How a job runs: on which devices and cores, in which slices, and with which settings of the compiler.

Nothing here changes what is computed. plan.py says which of these ways a job takes, and each is a wrapper
round a function that training/ has written.
"""

from .plan import plain

__all__ = ["plain"]
