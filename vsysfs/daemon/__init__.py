"""The worker's parts: its records and problems, and the work of keeping each view up to date."""
