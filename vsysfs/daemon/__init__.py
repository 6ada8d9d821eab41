"""What the worker knows and does: its records and problems, and keeping each view true."""
