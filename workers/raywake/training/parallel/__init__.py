"""The strategies by which workers share a model: `ddp`, `zero` and `fsdp`."""
