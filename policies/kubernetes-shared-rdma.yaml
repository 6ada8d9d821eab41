# A Kubernetes node with the shared RDMA device plugin, which gives a pod every adapter in its pool.
# Each pod keeps its own GPUs, and of the adapters only the InfiniBand port nearest to each GPU.
#
#   vsysfs serve --nri --policy policies/kubernetes-shared-rdma.yaml
version: 1
views:
  # Drivers, device plugins and monitors must see the whole node.
  - name: system
    match: {namespace: [kube-system, gpu-operator, network-operator, monitoring]}
    skip: true

  # Any pod can ask for this with an annotation, and still gets no more than it was granted.
  - name: all-granted
    match: {annotations: {vsysfs.io/rdma: granted}}

  # Every other pod. One with no GPU keeps all the InfiniBand ports that it was granted.
  - name: pods
    match: {}
    rdma: {link_layer: InfiniBand, nearest: 1}
