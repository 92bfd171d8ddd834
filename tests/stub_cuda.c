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

/* A test may set this, to hear of calls on the thread that makes them. */
void (*stub_listener)(const char *call, int card);
static __thread int card, last_error;
static int tell(const char *call) {
  if (stub_listener) stub_listener(call, card);
  return 0;
}

int cuDriverGetVersion(int *out) { *out = setting("STUB_VERSION", 13000); return 0; }
int cuDeviceGetCount(int *out) { *out = 2; return 0; }
int cudaGetDeviceCount(int *out) { *out = 2; return 0; }
int cudaGetDevice(int *out) { *out = card; return 0; }
int cudaSetDevice(int chosen) { card = chosen; return 0; }
int cudaDeviceSynchronize(void) { return tell("synchronise"); }
int cudaMemGetInfo(size_t *free, size_t *total) { *free = *total = 1ul << 33; return 0; }
int cudaGetDeviceProperties(int *properties, int device) {
  for (int index = 64; index < 180; index++) properties[index] = 1024;
  properties[77] = 32; /* warpSize */
  return 0;
}
const char *cudaGetErrorString(int code) {
  if (code == 209) return "no kernel image is available for execution on the device";
  return code == 2 ? "out of memory" : "a failure";
}
const char *cudaGetErrorName(int code) {
  return code == 209 ? "cudaErrorNoKernelImageForDevice" : "cudaErrorStub";
}
int cudaGetLastError(void) { int code = last_error; last_error = 0; return code; }
int __cudaLaunchKernel(void) { return last_error = setting("STUB_NO_CODE", 0) ? 209 : 0; }

int cudaMalloc(void **out, size_t size) {
  if (setting("STUB_FULL", 0)) return 2;
  tell("allocate");
  *out = memset(aligned_alloc(256, size + 256 - size % 256), 0, size);
  return 0;
}
int cudaFree(void *memory) { return memory ? tell("free") : 0; }
int cudaMallocHost(void **out, size_t size) { return cudaMalloc(out, size); }
int cudaMemcpy(void *to, const void *from, size_t size) { memmove(to, from, size); return 0; }

/* A capture records a copy from the host by its address, so a replay would read stale memory. */
static int capturing, copied_from_host;
int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind) {
  if (capturing && kind == 1) copied_from_host = 1;
  return cudaMemcpy(to, from, size);
}
/* As on the strictest cards, bytes (type 3) are multiplied only in sizes that come in fours. */
int cublasGemmEx(void *cublas, int ta, int tb, int m, int n, int k, void *alpha, void *a, int type) {
  return type == 3 && (m % 4 || k % 4 || setting("STUB_NO_BYTES", 0)) ? 15 : 0;
}
const char *cublasGetStatusString(int code) { return "not supported"; }

int cudaStreamCreateWithFlags(void **out) { return handle(out); }
int cublasCreate_v2(void **out) {
  tell(setting("CUBLAS_EMULATE_DOUBLE_PRECISION", 0) ? "emulate float64" : "native float64");
  return handle(out);
}
int cublasLtCreate(void **out) { return handle(out); }
int cudnnCreate(void **out) { return handle(out); }
int cudaStreamBeginCapture(void) {
  capturing = 1, copied_from_host = 0;
  return tell("capture");
}
int cudaStreamIsCapturing(void *stream, int *status) { *status = capturing; return 0; }
int cudaStreamEndCapture(void *stream, void **graph) {
  capturing = 0;
  return copied_from_host || setting("STUB_NO_CAPTURE", 0) ? 901 : handle(graph);
}
int cudaGraphInstantiate(void **out) { return handle(out); }
int cudaGraphExecDestroy(void) { return tell("free graph"); }
int cudaGraphLaunch(void) {
  const char *mark = getenv("STUB_LOST_IF_EXISTS");
  return mark && access(mark, F_OK) == 0 ? 719 : 0;
}
