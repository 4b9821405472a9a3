"""Devices, the pure tower step, and how gradients meet."""
