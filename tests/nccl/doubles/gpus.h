/* The GPUs that the double of CUDA tells of. */
#pragma once

enum { MAX_GPUS = 32, ADDRESS_SIZE = 16, UUID_TEXT_SIZE = 96 };

struct gpu {
    char address[ADDRESS_SIZE];
    char uuid[UUID_TEXT_SIZE]; /* such as GPU-5d2c... */
};

extern struct gpu gpus[MAX_GPUS];
extern int gpu_count;

/* The double of a function of CUDA's runtime or driver. */
void *cuda_double(const char *name);
