"""Reads transitions from arrays, from rows and from environments."""
