"""--recipe=auto: chooses ordinary settings within a time budget, and then runs them."""
