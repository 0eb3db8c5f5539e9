// The one function that a kernel's library exports. CONVERSIONS, COUNT, HOST_FUNCTION, MAJOR and MINOR are macros.

#include <pthread.h>
#include <stdint.h>

#define MOST_DEVICES 256
#define CAPABILITY_MAJOR 75
#define CAPABILITY_MINOR 76
#define TEXT(number) #number
#define CHIP(major, minor) "sm_" TEXT(major) TEXT(minor)

typedef struct {
  int64_t whole;
  double real;
} Number;

// From the CUDA runtime that PyTorch has loaded, so that no toolkit is needed.
int cudaGetDevice(int *);
int cudaDeviceGetAttribute(int *, int, int);
const char *cudaGetErrorString(int);

void _mlir_kernel_cuda_init(void **);
void _mlir_kernel_cuda_load_to_device(void **);
void HOST_FUNCTION(void **, int32_t);

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static void *code;
static _Atomic char is_loaded[MOST_DEVICES];

static const char *load(int device) {
  int major = 0, minor = 0, error = 0;
  void **place = &code;
  cudaDeviceGetAttribute(&major, CAPABILITY_MAJOR, device);
  cudaDeviceGetAttribute(&minor, CAPABILITY_MINOR, device);
  if (major != MAJOR || minor != MINOR) {
    return "this was compiled for " CHIP(MAJOR, MINOR) ", and the GPU is of another kind: compile it again there";
  }
  pthread_mutex_lock(&loading);
  if (!code) {
    _mlir_kernel_cuda_init((void *[]){&place, &error});
  }
  if (!error) {
    _mlir_kernel_cuda_load_to_device((void *[]){&place, &device, &error});
  }
  pthread_mutex_unlock(&loading);
  is_loaded[device] = !error;
  return error ? cudaGetErrorString(error) : 0;
}

// Returns why it failed, or null.
const char *fused_norm_launch(const Number *numbers, int64_t count, void *stream) {
  int device = 0, error = cudaGetDevice(&device);
  const char *problem = error ? cudaGetErrorString(error) : 0;
  if (count != COUNT || device >= MOST_DEVICES) {
    return "a launch does not fit its kernel; please report it";
  }
  if (problem || (!is_loaded[device] && (problem = load(device)))) {
    return problem;
  }
  HOST_FUNCTION((void *[]){CONVERSIONS, &stream, &error}, COUNT + 2);
  return error ? cudaGetErrorString(error) : 0;
}
