"""What a TensorFlow 1 script finds when it imports `tensorflow`."""
