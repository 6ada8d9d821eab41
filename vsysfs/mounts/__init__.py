"""Puts a view into a mount namespace, keeps it there and takes it out. Start at reconcile.py.

Standard library only.
"""
