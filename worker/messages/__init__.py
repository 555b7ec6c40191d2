"""Bytes to tickets; labels and dead letters to bytes; ticket files."""
