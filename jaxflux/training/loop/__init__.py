"""The compiled loop, the decisions that it makes after each row of the history, and its records."""
