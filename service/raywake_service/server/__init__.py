"""`raywake serve`. It keeps nothing: Ray Jobs is its queue, and the run store is its database."""
