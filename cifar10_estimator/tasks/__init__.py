"""What a model is trained to do: its targets, loss, predictions and scores."""
