"""Which samples make each batch, and which rank gets them. These are pure functions, with no I/O."""
