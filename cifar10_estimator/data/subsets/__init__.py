"""Which examples train, and which an accuracy may be measured on."""
