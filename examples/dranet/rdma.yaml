# A pod that gets one InfiniBand adapter from dranet. It sees that adapter alone, with no vsysfs policy.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: infiniband
spec:
  selectors:
    - cel: {expression: 'device.driver == "dra.net"'}
    - cel: {expression: 'device.attributes["dra.net"].?rdma.orValue(false)'}
    # Leaves out RoCE. dranet sets `encapsulation` only from a netdev, and an adapter may have none:
    # on a host without IPoIB, or in a rootless node.
    - cel: {expression: 'device.attributes["dra.net"].?encapsulation.orValue("infiniband") == "infiniband"'}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-adapter
spec:
  spec:
    devices:
      requests:
        - name: adapter
          exactly: {deviceClassName: infiniband, count: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: one-adapter
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: adapter, resourceClaimTemplateName: one-adapter}
  containers:
    # dranet gives the nodes to every container of the pod, so none has to name the claim.
    - name: look
      image: busybox
      command: [ls, /sys/class/infiniband, /dev/infiniband]
