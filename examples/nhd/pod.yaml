# A pod as it stands once NHD has placed it. Its ConfigMap, from which NHD reads its needs, is left out.
apiVersion: v1
kind: Pod
metadata:
  name: modem
  annotations:
    sigproc.viasat.io/cfg_type: triad
    # NHD adds these two: the host's /dev/nvidia6, and a netdev for the host-device plugin to move in.
    sigproc.viasat.io/nhd_gpu_devices.nvidia0: "6"
    k8s.v1.cni.cncf.io/networks: enp225s0f0@enp225s0f0
spec:
  schedulerName: nhd-scheduler
  restartPolicy: Never
  containers:
    - name: look
      image: busybox
      command: [ls, /sys/bus/pci/drivers/nvidia, /sys/class/infiniband]
      securityContext:
        privileged: true
