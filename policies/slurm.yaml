# A Slurm job's GPUs, and the RDMA ports nearest to them. It serves every job of a site, or one command:
#
#   sudo vsysfs install slurm --policy /etc/vsysfs/slurm.yaml      (a copy of this file)
#   srun --gpus-per-node=2 vsysfs run policies/slurm.yaml -- CMD
#
# A job with no GPU sees no GPU, and keeps every port. Every job keeps its IMEX channels.
version: 1
views:
  - name: job
    match: {}               # every step
    gpus: {from: slurm}     # those that the job may open, or else those that Slurm names
    rdma: nearest
