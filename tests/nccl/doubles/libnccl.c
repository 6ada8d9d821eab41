/* The released NCCL, which the variable REAL_NCCL names, for the probe of `vsysfs verify`. It plans and
 * connects an all-reduce as it would on GPUs. No kernel runs, so this file then adds the buffers up. */
#include <assert.h>
#include <dlfcn.h>
#include <err.h>
#include <stdlib.h>

#include "gpus.h"

enum { FLOAT = 7, SUM = 0 };

void redirect_cuda_runtime(void *nccl);

static void *nccl;
static float *buffers[MAX_GPUS];
static size_t values;
static int ranks;

#define REAL(function) ((int (*)())dlsym(nccl, #function))

int ncclCommInitAll(void **communicators, int count, const int *devices)
{
    if (!(nccl = dlopen(getenv("REAL_NCCL"), RTLD_NOW)))
        errx(1, "%s", dlerror());
    redirect_cuda_runtime(nccl);
    return REAL(ncclCommInitAll)(communicators, count, devices);
}

int ncclGroupStart(void) { return REAL(ncclGroupStart)(); }

int ncclAllReduce(float *from, float *to, size_t count, int type, int operation, void *communicator, void *stream)
{
    assert(from == to && type == FLOAT && operation == SUM);
    buffers[ranks++] = to;
    values = count;
    return REAL(ncclAllReduce)(from, to, count, type, operation, communicator, stream);
}

/* With NO_TRANSFER set, the buffers stay as they are. */
int ncclGroupEnd(void)
{
    for (size_t n = 0; n < values && !getenv("NO_TRANSFER"); n++) {
        float sum = 0;
        for (int rank = 0; rank < ranks; rank++)
            sum += buffers[rank][n];
        for (int rank = 0; rank < ranks; rank++)
            buffers[rank][n] = sum;
    }
    return REAL(ncclGroupEnd)();
}
