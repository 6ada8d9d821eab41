# One vsysfs daemon on each node, joined to containerd or CRI-O through NRI. See docs/kubernetes.md.
# It is the Helm chart for a site without Helm: on every Linux node, and with no metrics.
apiVersion: v1
kind: ConfigMap
metadata:
  name: vsysfs
  namespace: kube-system
data:
  # Drivers and device plugins see the whole node. Every other container sees the devices that it was granted.
  policy.yaml: |
    version: 1
    views:
      - name: skipped-namespaces
        match: {namespace: [gpu-operator, nvidia-gpu-operator, network-operator, nvidia-network-operator]}
        skip: true
      - name: skipped-without-devices
        match: {namespace: [kube-system], has_devices: false}
        skip: true
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: vsysfs
  namespace: kube-system
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: vsysfs
  updateStrategy:
    type: RollingUpdate
    # The new pod takes the FUSE connection from the old one, so both must run at once.
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  template:
    metadata:
      labels:
        # By this label the running daemon knows its successor, and leaves it the whole of /sys.
        app.kubernetes.io/name: vsysfs
    spec:
      hostPID: true  # to enter containers by the runtime's process numbers
      hostNetwork: true  # to see the host's interfaces, and the kernel's device events
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 120  # to detach a full node's containers
      priorityClassName: system-node-critical
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: vsysfs
          image: vsysfs:0.2.0  # build it from the Containerfile at the top of the checkout
          # A daemon that stops with no successor first gives the containers the real /sys again.
          command: [vsysfs, serve, --nri, --take-over, --on-stop, detach, --policy, /etc/vsysfs/policy.yaml]
          securityContext:
            privileged: true
          # No limits: a daemon that is throttled or killed stalls /sys for every job on the node.
          resources:
            requests:
              cpu: 100m
              memory: 256Mi
          # Both pods answer on one socket. Only `--own` tells that this one has taken over.
          readinessProbe:
            exec:
              command: [vsysfs, status, --own]
            periodSeconds: 10
            timeoutSeconds: 30
          # The daemon replaces a crashed worker itself, and a restart costs more than that. So be patient.
          livenessProbe:
            exec:
              command: [vsysfs, status]
            initialDelaySeconds: 60
            periodSeconds: 60
            timeoutSeconds: 30
            failureThreshold: 3
          terminationMessagePath: /tmp/termination-log  # the default would make a file in the host's /dev
          volumeMounts:
            - {name: dev, mountPath: /dev}
            - {name: runtime, mountPath: /run/vsysfs}
            - {name: nri, mountPath: /var/run/nri}
            - {name: policy, mountPath: /etc/vsysfs, readOnly: true}
      volumes:
        # A privileged pod's own /dev lacks the nodes of drivers that load after it starts.
        - name: dev
          hostPath: {path: /dev}
        - name: runtime
          hostPath: {path: /run/vsysfs, type: DirectoryOrCreate}
        # The folder, because the runtime makes a new socket each time it starts.
        - name: nri
          hostPath: {path: /var/run/nri, type: DirectoryOrCreate}
        - name: policy
          configMap: {name: vsysfs}
