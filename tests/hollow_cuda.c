/* The few CUDA calls that must do something for onnxruntime to open a session with no card.
   "Device" memory is host memory. Every other call succeeds and does nothing, so no kernel runs. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int setting(const char *name, int otherwise) {
  const char *text = getenv(name);
  return text ? atoi(text) : otherwise;
}
static int handle(void **out) { return !(*out = calloc(1, 64)); }

int cuDriverGetVersion(int *out) { *out = setting("HOLLOW_VERSION", 13000); return 0; }
int cuDeviceGetCount(int *out) { *out = 1; return 0; }
int cudaGetDeviceCount(int *out) { *out = 1; return 0; }
int cudaGetDevice(int *out) { *out = 0; return 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { *free = *total = 1ul << 33; return 0; }
int cudaGetDeviceProperties(int *properties, int device) {
  for (int index = 64; index < 180; index++) properties[index] = 1024;
  properties[77] = 32; /* warpSize */
  return 0;
}
const char *cudaGetErrorString(int code) { return code == 2 ? "out of memory" : "a failure"; }
const char *cudaGetErrorName(int code) { return "cudaErrorHollow"; }

int cudaMalloc(void **out, size_t size) {
  if (setting("HOLLOW_FULL", 0)) return 2;
  *out = memset(aligned_alloc(256, size + 256 - size % 256), 0, size);
  return 0;
}
int cudaMallocHost(void **out, size_t size) { return cudaMalloc(out, size); }
int cudaMemcpy(void *to, const void *from, size_t size) { memmove(to, from, size); return 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t size) { return cudaMemcpy(to, from, size); }

int cudaStreamCreateWithFlags(void **out) { return handle(out); }
int cublasCreate_v2(void **out) { return handle(out); }
int cublasLtCreate(void **out) { return handle(out); }
int cudnnCreate(void **out) { return handle(out); }
int cudaStreamEndCapture(void *stream, void **graph) {
  return setting("HOLLOW_NO_CAPTURE", 0) ? 901 : handle(graph);
}
int cudaGraphInstantiate(void **out) { return handle(out); }
int cudaGraphLaunch(void) {
  const char *mark = getenv("HOLLOW_LOST_IF_EXISTS");
  return mark && access(mark, F_OK) == 0 ? 719 : 0;
}
