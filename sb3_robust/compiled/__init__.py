"""Environments as compiled code runs them, and the handover between those and SB3's objects."""
