"""From any source to records."""
