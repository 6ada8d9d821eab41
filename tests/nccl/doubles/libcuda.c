/* The double of CUDA under the names of the driver's library, for the probes of `vsysfs verify`. */
#include <stddef.h>
#include <string.h>

#include "gpus.h"

enum { SUCCESS = 0, NO_DEVICE = 100, INVALID_CONTEXT = 201 };

#define AS(name, doubled, parameters, ...) \
    int name parameters { return ((int (*)())cuda_double(doubled))(__VA_ARGS__); }

AS(cuDeviceGetCount, "cudaGetDeviceCount", (int *out), out)
AS(cuDeviceGet, "cuDeviceGet", (int *out, int index), out, index)
AS(cuDeviceGetPCIBusId, "cudaDeviceGetPCIBusId", (char *out, int size, int device), out, size, device)
AS(cuDeviceGetAttribute, "cuDeviceGetAttribute", (int *out, int number, int device), out, number, device)
AS(cuDeviceCanAccessPeer, "cudaDeviceCanAccessPeer", (int *out), out)

static __thread struct gpu *context;

int cuInit(unsigned flags) { return gpu_count ? SUCCESS : NO_DEVICE; }
int cuCtxSynchronize(void) { return context ? SUCCESS : INVALID_CONTEXT; }

int cuDevicePrimaryCtxRetain(struct gpu **out, int device)
{
    *out = &gpus[device];
    return SUCCESS;
}

int cuCtxSetCurrent(struct gpu *chosen)
{
    context = chosen;
    return SUCCESS;
}

int cuMemAlloc_v2(void **out, size_t size)
{
    return context ? ((int (*)())cuda_double("cudaMalloc"))(out, size) : INVALID_CONTEXT;
}

int cuMemcpyHtoD_v2(void *to, const void *from, size_t size)
{
    memcpy(to, from, size);
    return cuCtxSynchronize();
}

int cuMemcpyDtoH_v2(void *to, const void *from, size_t size) { return cuMemcpyHtoD_v2(to, from, size); }
