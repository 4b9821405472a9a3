"""TFRecord files, ours and anyone's."""
