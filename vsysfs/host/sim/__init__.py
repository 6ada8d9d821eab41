"""Simulated hosts: a short description becomes the files that a kernel would show."""
