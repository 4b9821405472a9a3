"""What a checkpoint is used for. The end of a run, the commands and the Python API all go through here."""
