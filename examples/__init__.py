"""Short programs to copy from. Each runs as `python -m examples.NAME`."""
