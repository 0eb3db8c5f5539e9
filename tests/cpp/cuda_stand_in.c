// As much of the CUDA runtime as a launch needs. It runs nothing, and prints each launch's grid and block.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int nothing(int *value, int attribute) { return *value = 0; }

int cudaGetDevice(int *device) { return *device = 0; }

int cudaDeviceGetAttribute(int *value, int attribute, int device) {
  *value = attribute == 75 ? atoi(getenv("MAJOR")) : attribute == 76 ? 0 : 227 * 1024;
  return 0;
}

int cudaLibraryLoadData(void **library, const char *code) { return *library = (void *)code, 0; }
int cudaLibraryGetKernel(const char **kernel, void *library, const char *name) { return *kernel = strdup(name), 0; }
int cudaKernelSetAttributeForDevice(void) { return 0; }
int cudaFuncSetAttribute(void) { return 0; }
int cudaDriverGetVersion(int *version) { return *version = 13000, 0; }
int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, long flags, int *status) {
  *function = nothing;
  return status ? *status = 0 : 0;
}

int cudaLaunchKernelExC(const unsigned *config, const char *kernel) {
  return printf("%s %u %u\n", kernel, config[0], config[3]), fflush(stdout);
}

const char *cudaGetErrorString(int error) { return "the stand-in failed"; }
int aoti_torch_get_current_cuda_stream(int device, void **stream) { return *stream = 0, 0; }
