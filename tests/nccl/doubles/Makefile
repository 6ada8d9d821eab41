# Builds the doubles in the current folder, under the names that NCCL loads: make -f THIS_FILE
VPATH := $(dir $(MAKEFILE_LIST))
LIBRARY = gcc -O1 -Wall -shared -fPIC -o $@ $(filter %.c,$^)

all: libcuda-double.so libibverbs.so libmlx5.so probed/libcuda.so.1 probed/libnccl.so.2

libcuda-double.so: gpus.c cuda.c redirect.c gpus.h
	$(LIBRARY)

# These two would take the place of NVIDIA's own in other tests, so they lie apart.
probed/libcuda.so.1: libcuda.c libcuda-double.so
	mkdir -p probed && $(LIBRARY) -L. -lcuda-double

probed/libnccl.so.2: libnccl.c libcuda-double.so
	mkdir -p probed && $(LIBRARY) -L. -lcuda-double

libibverbs.so: verbs.map verbs_ports.c verbs_queues.c
	$(LIBRARY) -Wl,--version-script=$<,--no-as-needed -l:libibverbs.so.1

libmlx5.so: mlx5.map mlx5.c
	$(LIBRARY) -Wl,--version-script=$<
