"""What a run shows: progress, TensorBoard summaries and pictures."""
