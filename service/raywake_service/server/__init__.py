"""`raywake serve`. It is stateless: Ray Jobs is its queue, and the run store is its database."""
