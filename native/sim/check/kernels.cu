// Kernels for scripts/check-sim. NVIDIA's compiler turns them into PTX that Rexla did not write.
// Each has a host reference in check.py.

#define KERNEL extern "C" __global__ void
#define INDEX (blockIdx.x * blockDim.x + threadIdx.x)

typedef unsigned int u32;
typedef unsigned long long u64;

// c = a * b with 64 x 64 tiles in shared memory and 4 x 4 in each thread's registers.
KERNEL __launch_bounds__(256) product(const float *__restrict__ a, const float *__restrict__ b,
                                      float *c, int m, int n, int k) {
  __shared__ __align__(16) float left[16][64], right[16][64];
  int x = threadIdx.x % 16 * 4, y = threadIdx.x / 16 * 4;
  int top = blockIdx.y * 64, side = blockIdx.x * 64;
  float sum[4][4] = {};
  for (int base = 0; base < k; base += 16) {
    for (int i = threadIdx.x; i < 1024; i += 256) {
      int row = top + i / 16, depth = base + i % 16;
      left[i % 16][i / 16] = row < m && depth < k ? a[row * k + depth] : 0;
      int column = side + i % 64;
      depth = base + i / 64;
      right[i / 64][i % 64] = column < n && depth < k ? b[depth * n + column] : 0;
    }
    __syncthreads();
#pragma unroll
    for (int depth = 0; depth < 16; depth++) {
      float4 p = *(float4 *)&left[depth][y], q = *(float4 *)&right[depth][x];
      float rows[4] = {p.x, p.y, p.z, p.w}, columns[4] = {q.x, q.y, q.z, q.w};
      for (int i = 0; i < 4; i++)
        for (int j = 0; j < 4; j++) sum[i][j] += rows[i] * columns[j];
    }
    __syncthreads();
  }
  for (int i = 0; i < 4; i++)
    for (int j = 0; j < 4; j++)
      if (top + y + i < m && side + x + j < n) c[(top + y + i) * n + side + x + j] = sum[i][j];
}

KERNEL row_sums(const float *rows, float *sums, int width) {
  extern __shared__ float partial[];
  float sum = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) sum += rows[blockIdx.x * width + i];
  for (int step = 16; step; step /= 2) sum += __shfl_down_sync(~0u, sum, step);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x < 32) {
    sum = threadIdx.x < blockDim.x / 32 ? partial[threadIdx.x] : 0;
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (threadIdx.x == 7) sums[blockIdx.x] = sum;
  }
}

KERNEL lanes(const int *in, int *out) {
  __shared__ int ring[64];
  int i = threadIdx.x, v = in[i];
  out += 8 * i;
  out[0] = __shfl_up_sync(~0u, v, 3, 8);
  out[1] = __shfl_down_sync(~0u, v, 5, 16);
  out[2] = __shfl_sync(~0u, v, 6, 4);
  out[3] = __ballot_sync(~0u, v & 1);
  out[4] = __any_sync(~0u, v == 5) + 2 * __all_sync(~0u, v != 5);
  out[5] = __syncthreads_count(v > 0);
  ring[i] = v;
  __syncwarp();
  out[6] = ring[i ^ 9];
  out[7] = i & 1 ? __shfl_xor_sync(0xAAAAAAAA, v, 2) : -1;
}

#define MATH(name, type, f)                                                                   \
  KERNEL name(const type *in, type *out) {                                                    \
    type x = in[INDEX], a = fabs##f(x), s = x / (1 + a);                                      \
    type results[] = {exp##f(8 * s), sin##f(x),  cos##f(x),       tan##f(x),  log##f(a),      \
                      pow##f(a, s),  erf##f(x),  tanh##f(x),      atan##f(x), asin##f(s / 2), \
                      sqrt##f(a),    log1p##f(a), fmod##f(x, 3),  cbrt##f(x), floor##f(x),    \
                      rint##f(x),    1 / x,      atan2##f(x, -2), s};                         \
    for (int i = 0; i < 19; i++) out[19 * INDEX + i] = results[i];                            \
  }
MATH(math32, float, f)
MATH(math64, double, )

KERNEL directed(const float *in, float *out) {
  float a = in[2 * INDEX], b = in[2 * INDEX + 1];
  double wide = (double)a * b;
  float results[] = {__fadd_rd(a, b), __fadd_ru(a, b), __fadd_rz(a, b),
                     __fmul_rd(a, b), __fmul_ru(a, b), __fmul_rz(a, b),
                     __fdiv_rd(a, b), __fdiv_ru(a, b), __fdiv_rz(a, b),
                     __fmaf_rd(a, b, a), __fmaf_ru(a, b, a), __fmaf_rz(a, b, a),
                     __double2float_rd(wide), __double2float_ru(wide), __double2float_rz(wide)};
  for (int i = 0; i < 15; i++) out[15 * INDEX + i] = results[i];
}

KERNEL integers(const long long *in, long long *out) {
  long long a = in[2 * INDEX], b = in[2 * INDEX + 1];
  int x = a, y = b;
  unsigned __int128 sum = ((unsigned __int128)(u64)a << 64 | (u64)b) + (u64)a;
  long long results[] = {a / b, a % b, (long long)((u64)a / (u64)b), x / y, x % y, (u32)x / (u32)y,
                         x / 7, a % 1000, (short)a / (signed char)b, __mul64hi(a, b),
                         (long long)__umul64hi(a, b), __mulhi(x, y), __popcll(a), __clzll(a),
                         __ffs(x), __brev(x), a >> (b & 63), __funnelshift_l(x, y, b >> 8),
                         __byte_perm(x, y, 0x6403), min(a, b), (u32)x >> 5 & 0x7FF,
                         (long long)(sum >> 64), __mul24(x, y), (long long)(float)a};
  for (int i = 0; i < 24; i++) out[24 * INDEX + i] = results[i];
}

// The wheel has no cuda_fp16.h, whose conversions are these two instructions.
KERNEL halves(const float *in, unsigned short *narrow, float *wide) {
  unsigned short half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(in[INDEX]));
  narrow[INDEX] = half;
  asm("{.reg.f16 t; mov.b16 t, %1; cvt.f32.f16 %0, t;}" : "=f"(wide[INDEX]) : "h"(half));
}

__constant__ int weights[5] = {3, -1, 4, -1, 5};
__device__ short offsets[3] = {100, -200, 300};

struct Walk {
  int steps;
  u64 peak;
};

__device__ __noinline__ Walk collatz(u64 n, int *visits) {
  Walk walk = {0, n};
  for (; n != 1; walk.steps++) {
    visits[n % 7]++;
    if (n % 2) {
      n = 3 * n + 1;
      if (n > 5000) break;
      walk.peak = max(walk.peak, n);
    } else {
      n /= 2;
    }
  }
  return walk;
}

KERNEL divergent(int *out, int count) {
  int i = INDEX, visits[7] = {};
  if (i >= count) return;
  Walk walk = collatz(i + 1, visits);
  out[i] = walk.steps * weights[i % 5] + walk.peak + visits[i % 7] * offsets[i % 3];
}

KERNEL atomics(const int *in, int *bins, int *extremes, float *sum, u64 *largest) {
  __shared__ int own[16];
  int v = in[INDEX];
  if (threadIdx.x < 16) own[threadIdx.x] = 0;
  __syncthreads();
  atomicAdd(&own[v & 15], 1);
  __syncthreads();
  if (threadIdx.x < 16) atomicAdd(&bins[threadIdx.x], own[threadIdx.x]);
  atomicMin(extremes, v);
  atomicMax(extremes + 1, v);
  atomicXor(extremes + 2, v);
  atomicInc((u32 *)extremes + 3, 99);
  atomicAdd(sum, v);
  u64 seen = *largest, square = (long long)v * v;
  while (seen < square) seen = atomicCAS(largest, seen, square);
}

KERNEL vectors(const char4 *bytes, const short2 *shorts, const double2 *doubles, int4 *out, uchar4 *back) {
  char4 b = __ldg(bytes + INDEX);
  short2 s = shorts[INDEX];
  double2 d = doubles[INDEX];
  out[INDEX] = make_int4(b.x + b.w, b.y * b.z, s.x - s.y, d.x * d.y);
  back[INDEX] = make_uchar4(b.w, b.z, s.x, b.x);
}
