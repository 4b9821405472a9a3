"""From examples to augmented batches."""
