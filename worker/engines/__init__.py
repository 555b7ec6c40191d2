"""Engines turn batches of token IDs into logits."""
