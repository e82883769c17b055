"""The training loop and its parts. Only `ray_train` knows that Ray runs it."""
