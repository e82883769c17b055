"""A causal language model, trained on text files, documents, chats or token shards."""
