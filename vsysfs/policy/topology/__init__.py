"""Says what is near what, from the PCI tree or from a topology file."""
