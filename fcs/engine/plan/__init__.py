"""Arguments checked and resolved into an immutable list of steps, before any work."""
