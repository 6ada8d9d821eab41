#!/bin/sh
# Each rank sees the step's GPUs and the RDMA ports nearest to them. From the top of the checkout:
#
#   sbatch examples/slurm/job.sh COMMAND...
#
#SBATCH --ntasks-per-node=2
#SBATCH --gres=gpu:2
set -eu

# `vsysfs env` runs inside the view, so that NCCL and UCX are told the ports of each rank's own node.
srun vsysfs run policies/slurm.yaml -- sh -c 'names=$(vsysfs env) && eval "$names" && exec "$@"' sh "$@"
