"""The ways in which containers and jobs reach the daemon: the control socket, NRI and Slurm."""
