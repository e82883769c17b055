"""The update as one pass over memory: a kernel for each kind of device, and a reference."""
