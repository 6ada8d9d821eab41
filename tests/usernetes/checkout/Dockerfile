FROM localhost/kind-node
ENTRYPOINT ["/usr/local/bin/entrypoint", "/sbin/init"]
