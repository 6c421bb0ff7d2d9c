"""What any long-running program needs: errors, logging, atomic files, checkpoints and process groups."""
