# A pod with two GPUs and an IMEX channel from NVIDIA's DRA driver. With no vsysfs policy it sees those GPUs,
# that channel, and the node's NVSwitches.
apiVersion: resource.nvidia.com/v1beta1
kind: ComputeDomain
metadata:
  name: training
spec:
  numNodes: 1
  channel:
    resourceClaimTemplate: {name: training-channel}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: two-gpus
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly: {deviceClassName: gpu.nvidia.com, count: 2}
---
apiVersion: v1
kind: Pod
metadata:
  name: training
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: gpus, resourceClaimTemplateName: two-gpus}
    - {name: channel, resourceClaimTemplateName: training-channel}
  containers:
    - name: look
      image: busybox
      command: [ls, /sys/bus/pci/drivers/nvidia, /dev/nvidia-caps-imex-channels]
      resources:
        claims: [{name: gpus}, {name: channel}]
