"""Image-text retrieval with a cross-encoder, as UNIMO (Li et al., ACL 2021) is fine-tuned for it."""
