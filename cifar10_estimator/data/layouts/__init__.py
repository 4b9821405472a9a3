"""What the folders and tables around image files say of them, and which reading of that is taken."""
