// The tests' kernels. kernels.c has the first four for the host. kernels.ptx is made by scripts/cu-to-ptx.

#define KERNEL extern "C" __global__ void
#define EACH(i, n) int i = blockIdx.x * blockDim.x + threadIdx.x; if (i < n)

KERNEL scale(const float *x, float *y, int n, float factor) {
  EACH(i, n) y[i] = factor * x[i];
}

// Leaves `zeros` dirty, so that a later call shows if it is not cleared again.
KERNEL tally(const int *x, int *twice, int *total, int n, int *scratch, int *zeros) {
  EACH(i, n) {
    scratch[i] = 2 * x[i];
    twice[i] = scratch[i] + zeros[i];
    zeros[i] = 1000;
    atomicAdd(total, x[i]);
  }
}

struct Line { double slope; long long offset; };

KERNEL reordered(signed char step, double *y, Line line, const double *x) {
  *y = line.slope * *x + line.offset + step;
}

// Copies x, but for one element: it goes to `to`, and `error` is added to it.
KERNEL faulty(const float *x, float *y, int n, int from, int to, float error) {
  EACH(i, n) if (i != from) y[i] = x[i];
  if (i == from) y[to] = x[to < 0 || to >= n ? from : to] + error;
  if (i == from && (to < 0 || to >= n)) y[from] = x[from];
}

// Each thread leaves its number at the far end of shared memory, and takes that of its mirror image.
KERNEL __launch_bounds__(64) mirror(const int *x, int *y, int words) {
  extern __shared__ int shared[];
  int threads = blockDim.x * blockDim.y * blockDim.z;
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  int i = ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * threads + thread;
  shared[words - 1 - thread] = x[i];
  __syncthreads();
  y[i] = shared[words - threads + thread];
}
