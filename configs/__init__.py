"""Ready jobs, which `raywake train NAME` finds by name."""
