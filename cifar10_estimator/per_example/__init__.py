"""Each example's own gradient, and what it reveals."""
