"""Named arrays on disk: in files that a job keeps, and in the cache."""
