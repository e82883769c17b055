"""The terminal during a command: the progress display, captured output, and signals."""
