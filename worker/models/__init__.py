"""Checkpoints, tokenizing, heads and digests."""
