"""Compares /sys in a view with /sys without one. `compare` in compare.py is the entry point."""
