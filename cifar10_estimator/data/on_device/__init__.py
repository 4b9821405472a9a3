"""Batches that are made where a tower runs, from choices that the host draws. They are those of batching/."""
