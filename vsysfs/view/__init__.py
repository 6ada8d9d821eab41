"""Which paths show, what is synthesized, and why. No FUSE and no trio."""
