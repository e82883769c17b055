"""The training loop and its parts. Only `ray/` knows that Ray runs it."""
