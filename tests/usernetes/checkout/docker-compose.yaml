services:
  node:
    build: .
    hostname: node
    privileged: true
    network_mode: slirp4netns
    ports: ["127.0.0.1:6443:6443"]
    volumes:
      - .:/usernetes:ro
      - node-var:/var
      - ../containerd:/var/lib/containerd  # with the images, which the guest would unpack for minutes
      - {type: tmpfs, target: /run}
      - {type: tmpfs, target: /tmp}
    environment:
      KUBECONFIG: /etc/kubernetes/admin.conf
volumes:
  node-var: {}
