"""A causal language model, trained on text files, documents or token shards."""
