"""Which images are of one subject, where the user has not said so."""
