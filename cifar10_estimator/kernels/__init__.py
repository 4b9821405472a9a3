"""CPU kernels of our own, compiled on first use. docs/performance.md says why they exist."""
