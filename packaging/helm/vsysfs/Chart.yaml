apiVersion: v2
name: vsysfs
description: Gives each container a /sys and /dev/infiniband with only its own GPUs and RDMA ports
version: 0.2.0
appVersion: 0.2.0
# For a DaemonSet's maxSurge.
kubeVersion: ">=1.22.0-0"
