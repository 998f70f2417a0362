"""The shared form: its nodes, how they are built, and what they mean."""
