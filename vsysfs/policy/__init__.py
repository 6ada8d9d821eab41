"""Decides which devices a view gets. `file` parses a policy, and `selection` applies it with `topology`."""
