"""What the machine has: the scan, events, captures and simulated hosts."""
