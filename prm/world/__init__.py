"""The embedded arithmetic world."""
