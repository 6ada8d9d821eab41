/* Doubles of CUDA's runtime and driver. GPU memory is ordinary memory, and no kernel runs.
 * A double declares only the leading arguments that it uses, which x86-64 allows. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "gpus.h"

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NO_DEVICE = 100 };
enum { CUDA_12_9 = 12090, UUID_SIZE = 16, PEER_MEMORY_SIZE = 64 << 20 };
/* How much of cudaFuncAttributes and cudaDeviceProp is cleared: what every CUDA 12 has. */
enum { FUNCTION_ATTRIBUTES_SIZE = 56, DEVICE_PROPERTIES_SIZE = 712 };
enum attribute {
    MULTIPROCESSOR_COUNT = 16,
    COMPUTE_CAPABILITY_MAJOR = 75,
    MAX_SHARED_MEMORY_PER_BLOCK = 97,
    GPUDIRECT_RDMA_SUPPORTED = 116,
};

static __thread int current_device;

static int answer(int *out, int value)
{
    *out = value;
    return SUCCESS;
}

static int do_nothing(void) { return SUCCESS; }
static const char *get_error_string(void) { return "an error of CUDA's double"; }
static int get_version(int *out) { return answer(out, CUDA_12_9); }
static int get_device_count(int *out) { return answer(out, gpu_count); }
static int get_current_device(int *out) { return answer(out, current_device); }
static int can_access_peer(int *out) { return answer(out, true); }
static int is_capturing(void *stream, int *out) { return answer(out, false); }

static int set_current_device(int device)
{
    current_device = device;
    return SUCCESS;
}

/* For ranks.py: makes the GPU at this address the thread's current one. */
int choose_gpu(const char *address)
{
    for (int device = 0; device < gpu_count; device++)
        if (strcasecmp(gpus[device].address, address) == 0)
            return set_current_device(device);
    return NO_DEVICE;
}

static int get_address(char *out, int size, int device)
{
    snprintf(out, size, "%s", gpus[device].address);
    return SUCCESS;
}

/* The processes that play different nodes see the same GPUs, so the node's name is part of this. */
static int get_uuid(char *out, int device)
{
    const char *node = getenv("NCCL_HOSTID");
    memset(out, 0, UUID_SIZE);
    snprintf(out, UUID_SIZE, "%.8s%s", gpus[device].uuid + strlen("GPU-"), node ? node : "");
    return SUCCESS;
}

static int get_attribute(int *out, enum attribute attribute, int device)
{
    switch (attribute) {
    case GPUDIRECT_RDMA_SUPPORTED: return answer(out, true);
    case COMPUTE_CAPABILITY_MAJOR: return answer(out, 9); /* these three as on an H100 */
    case MULTIPROCESSOR_COUNT: return answer(out, 132);
    case MAX_SHARED_MEMORY_PER_BLOCK: return answer(out, 227 << 10);
    default: return answer(out, 0);
    }
}

static int get_function_attributes(void *out)
{
    memset(out, 0, FUNCTION_ATTRIBUTES_SIZE);
    return SUCCESS;
}

static int get_device_properties(void *out)
{
    memset(out, 0, DEVICE_PROPERTIES_SIZE);
    return SUCCESS;
}

/* Memory is never freed, and costs nothing until it is touched. */
static int allocate(void **out, size_t size)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *out = mmap(NULL, size ? size : 1, PROT_READ | PROT_WRITE, flags, -1, 0);
    return *out == MAP_FAILED ? OUT_OF_MEMORY : SUCCESS;
}

static int open_peer_memory(void **out) { return allocate(out, PEER_MEMORY_SIZE); }

static int get_device_pointer(void **out, void *host_pointer)
{
    *out = host_pointer;
    return SUCCESS;
}

/* NCCL finds the driver's functions through these two. */
static int get_entry_point(const char *name, void **out, uint64_t flags, int *status)
{
    *out = cuda_double(name);
    return status ? answer(status, SUCCESS) : SUCCESS;
}

static int get_entry_point_by_version(const char *name, void **out, int version, uint64_t flags, int *status)
{
    return get_entry_point(name, out, flags, status);
}

static const struct {
    const char *name;
    void *function;
} DOUBLES[] = {
    {"cuDeviceGet", answer}, /* a device's handle is its number */
    {"cuDeviceGetAttribute", get_attribute},
    {"cuDeviceGetUuid", get_uuid},
    {"cudaDeviceCanAccessPeer", can_access_peer},
    {"cudaDeviceGetAttribute", get_attribute},
    {"cudaDeviceGetPCIBusId", get_address},
    {"cudaDriverGetVersion", get_version},
    {"cudaFuncGetAttributes", get_function_attributes},
    {"cudaGetDevice", get_current_device},
    {"cudaGetDeviceCount", get_device_count},
    {"cudaGetDeviceProperties", get_device_properties},
    {"cudaGetDriverEntryPoint", get_entry_point},
    {"cudaGetDriverEntryPointByVersion", get_entry_point_by_version},
    {"cudaGetErrorString", get_error_string},
    {"cudaHostAlloc", allocate},
    {"cudaHostGetDevicePointer", get_device_pointer},
    {"cudaIpcOpenMemHandle", open_peer_memory},
    {"cudaMalloc", allocate},
    {"cudaRuntimeGetVersion", get_version},
    {"cudaSetDevice", set_current_device},
    {"cudaStreamGetCaptureInfo", is_capturing},
    {"cudaStreamIsCapturing", is_capturing},
};

/* A suffix such as _v2 is ignored. A function that is not listed succeeds and does nothing. */
void *cuda_double(const char *name)
{
    size_t length = strcspn(name, "_");
    for (size_t n = 0; n < sizeof DOUBLES / sizeof *DOUBLES; n++)
        if (strlen(DOUBLES[n].name) == length && strncmp(DOUBLES[n].name, name, length) == 0)
            return DOUBLES[n].function;
    return do_nothing;
}
