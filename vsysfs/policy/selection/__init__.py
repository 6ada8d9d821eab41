"""Assigns devices to a view, a container or a job."""
