"""Finds out which devices a host has. The host may be this machine, a capture or a simulated one."""
