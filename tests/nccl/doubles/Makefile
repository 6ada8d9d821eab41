# Builds the doubles in the current folder, under the names that NCCL loads: make -f THIS_FILE
VPATH := $(dir $(MAKEFILE_LIST))
LIBRARY = gcc -O1 -Wall -shared -fPIC -o $@ $(filter %.c,$^)

all: libcuda-double.so libibverbs.so libmlx5.so

libcuda-double.so: gpus.c cuda.c redirect.c gpus.h
	$(LIBRARY)

libibverbs.so: verbs.map verbs_ports.c verbs_queues.c
	$(LIBRARY) -Wl,--version-script=$<,--no-as-needed -l:libibverbs.so.1

libmlx5.so: mlx5.map mlx5.c
	$(LIBRARY) -Wl,--version-script=$<
