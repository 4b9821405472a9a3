"""Training on several machines: TF_CONFIG, the launcher and Ray."""
