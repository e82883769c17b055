"""A causal language model, trained on text files or token shards."""
