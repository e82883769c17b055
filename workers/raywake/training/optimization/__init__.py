"""A run's optimizer: building it, saving its state, and loss scaling."""
