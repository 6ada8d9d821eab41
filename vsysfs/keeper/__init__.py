"""The process that holds the kernel's connection, and keeps a worker running. Standard library only."""
