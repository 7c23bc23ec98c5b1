"""The exact solvers. ``objectives`` has the public functions, and chooses among the modules for each objective."""
