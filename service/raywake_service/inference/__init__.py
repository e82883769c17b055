"""Uses saved weights in this process: evaluation, prediction and export."""
