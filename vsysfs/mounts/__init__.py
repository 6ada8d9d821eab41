"""The mounter: the process that puts a view into a mount namespace. Standard library only."""
