#!/bin/sh
# A one-node cluster that lives as long as a Slurm job. After `vsysfs install usernetes`, in that checkout:
#
#   sbatch .../examples/usernetes/job.sh kubectl apply -f workload.yaml
#
#SBATCH --nodes=1
#SBATCH --gres=gpu:2
set -eu
trap 'make down-v' EXIT

# `make up` must run inside the job: it hands SLURM_JOB_GPUS to the node.
make up kubeadm-init install-flannel kubeconfig
export KUBECONFIG="$PWD/kubeconfig"
"$@"
