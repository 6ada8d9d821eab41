"""The process that holds what must outlive a worker, and the steps by which a command becomes it."""
