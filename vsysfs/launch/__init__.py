"""Starts the daemon for `serve`, `mount` and `run`, and puts its worker together."""
