"""Size a pod job and run it."""
