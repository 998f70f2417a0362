"""Measurements of jaxflux: beside its peers, across devices, and through each interface."""

import os

# A time that includes compiling must not depend on what has run before. Whole scripts get their own cache.
os.environ.setdefault("JAXFLUX_CACHE", "off")
