"""The FUSE filesystem: operations, inode tables and the kernel connection."""
