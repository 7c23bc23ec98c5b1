"""FiniteMDP, its readers, and the policies that act in it."""
