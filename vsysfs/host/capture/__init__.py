"""Saves a host as one archive that `--host` replays."""
