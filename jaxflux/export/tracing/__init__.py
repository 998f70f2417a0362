"""From a model to the shared form, for a whole sample and for one time step."""
