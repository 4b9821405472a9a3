"""SavedModels and LiteRT files, and what they hold."""
