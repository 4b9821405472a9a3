"""Magnitude pruning while training, and the smaller models that it leaves."""
