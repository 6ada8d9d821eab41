"""Decides which paths a view shows, what it makes up, and why. It uses neither FUSE nor trio."""
