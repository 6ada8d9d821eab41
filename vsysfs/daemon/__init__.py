"""The running daemon: keeper, worker, views by container, control socket, NRI and saved state."""
