"""From the shared form to loops over flat arrays, which C and Julia spell in their own ways."""
