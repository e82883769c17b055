"""The training loop and its parts. Only the `ray_` modules know that Ray runs it."""
