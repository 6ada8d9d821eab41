# A Slurm job's GPUs, and the RDMA ports nearest to them.
#
#   srun --gpus-per-node=2 vsysfs run policies/slurm.yaml -- CMD
#
# A job with no GPU gets no GPU and no port. If such jobs need the fabric, use `rdma: all` for them.
version: 1
views:
  - name: job
    gpus: {from: slurm}     # SLURM_STEP_GPUS, or else SLURM_JOB_GPUS
    rdma: nearest
