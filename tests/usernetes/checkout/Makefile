# The targets of Usernetes that examples/usernetes/job.sh uses, for a machine with no registry and no systemd.
COMPOSE := python -m podman_compose --in-pod=false --podman-run-args=--cgroup-parent=/job/containers

up:  # the image was built outside the guest
	$(COMPOSE) up --no-build -d

shell:
	$(COMPOSE) exec node bash

kubeadm-init:
	$(COMPOSE) exec -T node kubeadm init --config /usernetes/kubeadm.yaml --skip-token-print

install-flannel:  # one node needs no overlay, and the image has a `ptp` network

kubeconfig:
	$(COMPOSE) exec -T node sed s,//node:,//127.0.0.1:, /etc/kubernetes/admin.conf >kubeconfig

down-v:
	$(COMPOSE) down -v
