"""Fit a model to labelled tickets, and score one."""
