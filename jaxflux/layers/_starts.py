from jax.nn.initializers import normal, ones as ones32, zeros as zeros32  # noqa: F401

randn32 = normal(1.0)
