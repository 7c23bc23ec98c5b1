"""The learn loop of the online algorithms, with its stepwise and its compiled path."""
