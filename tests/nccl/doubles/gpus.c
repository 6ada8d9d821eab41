/* CUDA's double counts GPUs as CUDA does: those whose nodes open, as the real NVML finds them, in PCI order.
 * CUDA_VISIBLE_DEVICES chooses among them, here by UUID only. */
#include "gpus.h"

#include <dlfcn.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct gpu gpus[MAX_GPUS];
int gpu_count;

struct pci_info { /* nvmlPciInfo_t */
    char short_address[ADDRESS_SIZE];
    unsigned domain, bus, device, device_and_vendor, subsystem_device_and_vendor;
    char address[32];
};

#define NVML(function, ...) ((int (*)())dlsym(nvml, #function))(__VA_ARGS__)

__attribute__((constructor)) static void find_gpus(void)
{
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW), *handle;
    if (!nvml)
        errx(1, "%s", dlerror());
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    unsigned count = 0;
    if (NVML(nvmlInit_v2) || NVML(nvmlDeviceGetCount_v2, &count))
        return;
    for (unsigned index = 0; index < count && gpu_count < MAX_GPUS; index++) {
        struct gpu *gpu = &gpus[gpu_count];
        struct pci_info pci;
        if (NVML(nvmlDeviceGetHandleByIndex_v2, index, &handle) || NVML(nvmlDeviceGetPciInfo_v3, handle, &pci) ||
            NVML(nvmlDeviceGetUUID, handle, gpu->uuid, UUID_TEXT_SIZE))
            errx(1, "NVML does not describe its GPU %u", index);
        snprintf(gpu->address, ADDRESS_SIZE, "%04X:%02X:%02X.0", pci.domain, pci.bus, pci.device);
        gpu_count += !visible || strstr(visible, gpu->uuid);
    }
}
