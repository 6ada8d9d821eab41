"""Mounts, a container's device nodes and the control protocol. Standard library only."""
