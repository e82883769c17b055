"""Sequence tagging with a lexicon: LEBERT (Liu et al., ACL 2021) and its two baselines."""
