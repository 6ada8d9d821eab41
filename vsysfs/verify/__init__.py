"""`vsysfs verify`: runs programs with and without a view, and compares what they say.

It starts in checks.py.
"""
