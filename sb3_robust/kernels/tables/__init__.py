"""The one layout of a finite problem's transitions, and its checks."""
