"""Reading users' files. Nothing here imports torch."""
