"""What can be read off the trace of a function: how much work it is, how it ends, and what it keeps apart."""
