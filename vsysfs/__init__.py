"""Per-container views of /sys. Imports nothing, because the hook starts for every container."""
