"""`with` blocks through which a user's exception passes untouched."""

import functools
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Any


def block[**Arguments, Value](
    function: Callable[Arguments, Generator[Value]],
) -> Callable[Arguments, AbstractContextManager[Value]]:
    """`contextlib.contextmanager`, which fails on an exception that forbids setting its attributes."""

    @functools.wraps(function)
    def start(*args: Arguments.args, **kwargs: Arguments.kwargs) -> AbstractContextManager[Value]:
        return _Block(function(*args, **kwargs))

    return start


class _Block[Value](AbstractContextManager[Value]):
    def __init__(self, steps: Generator[Value]) -> None:
        self._steps = steps

    def __enter__(self) -> Value:
        return next(self._steps)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        try:
            next(self._steps, None) if error is None else self._steps.throw(error)
        except BaseException as raised:
            # A generator turns a StopIteration that passes through it into a RuntimeError.
            if raised is not error and not (isinstance(error, StopIteration) and raised.__cause__ is error):
                raise
