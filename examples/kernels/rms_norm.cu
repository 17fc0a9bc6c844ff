// RMS normalisation of each row: y = x / sqrt(mean(x^2) + epsilon) * weight.
// One block takes one row. Its threads are whole warps, and it needs a float of shared memory for each warp.
//
// rms_norm.ptx is made from this by scripts/cu-to-ptx. `nvcc -ptx` does as well.

__device__ float warp_sum(float value) {
  for (int distance = 16; distance > 0; distance /= 2)
    value += __shfl_xor_sync(0xffffffff, value, distance);
  return value;
}

extern "C" __global__ void rms_norm(const float *x, const float *weight, float *y, int columns,
                                    float epsilon) {
  extern __shared__ float warp_totals[];
  x += (size_t)blockIdx.x * columns;
  y += (size_t)blockIdx.x * columns;

  float squares = 0;
  for (int i = threadIdx.x; i < columns; i += blockDim.x) squares += x[i] * x[i];
  squares = warp_sum(squares);

  int lane = threadIdx.x % 32;
  if (lane == 0) warp_totals[threadIdx.x / 32] = squares;
  __syncthreads();
  float total = warp_sum(lane < blockDim.x / 32 ? warp_totals[lane] : 0);

  float scale = rsqrtf(total / columns + epsilon);
  for (int i = threadIdx.x; i < columns; i += blockDim.x) y[i] = x[i] * scale * weight[i];
}
