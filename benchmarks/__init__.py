"""Measurements of jaxflux: beside its peers, across devices, and through each interface."""
