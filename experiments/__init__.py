"""The experiments of five Flux articles. Each module is a tutorial, a command and a function `run`."""
