"""The loop, its ports and its stages."""
