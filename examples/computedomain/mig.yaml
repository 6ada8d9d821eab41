# A pod with one MIG slice. A slice has no PCI function, so the pod sees the GPU that it was cut from.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-slice
spec:
  spec:
    devices:
      requests:
        - name: slice
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel: {expression: 'device.attributes["gpu.nvidia.com"].profile == "1g.10gb"'}
---
apiVersion: v1
kind: Pod
metadata:
  name: inference
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: slice, resourceClaimTemplateName: one-slice}
  containers:
    - name: look
      image: busybox
      command: [ls, /sys/bus/pci/drivers/nvidia]
      resources:
        claims: [{name: slice}]
