"""Settings of XLA for the programs that jaxflux compiles. They change nothing outside those."""

from typing import Any


def compiler_options(platform: str) -> dict[str, Any]:
    return {}
