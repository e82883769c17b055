"""The Ray cluster that a command uses, and how many workers fit on it."""
