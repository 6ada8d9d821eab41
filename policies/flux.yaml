# A Flux job's GPUs, and the RDMA ports nearest to them.
#
#   flux run --gpus-per-task=2 vsysfs run policies/flux.yaml -- CMD
#
# A job with no GPU gets no GPU and no port. If such jobs need the fabric, use `rdma: all` for them.
version: 1
views:
  - name: job
    gpus: {from: flux}      # CUDA_VISIBLE_DEVICES, where -1 means none
    rdma: nearest
