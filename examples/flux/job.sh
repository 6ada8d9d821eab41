#!/bin/sh
# Each rank sees the job's GPUs on its node and the RDMA ports nearest to them.
# From the top of the checkout:
#
#   flux batch examples/flux/job.sh COMMAND...
#
#flux: --nslots=2
#flux: --gpus-per-slot=1
set -eu

flux run --ntasks=2 --gpus-per-task=1 vsysfs run policies/flux.yaml -- "$@"
