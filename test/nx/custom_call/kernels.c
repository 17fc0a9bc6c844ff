// The tests' host functions. kernels.cu has the first four for CUDA.

#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>

#define FUNCTION(name) int name(void *const *p, size_t count, char *message)
#define VALUE(type, at) (*(const type *)p[at])

#ifndef BIAS
#define BIAS 0
#endif

FUNCTION(scale) {
  if (count != 4) return snprintf(message, 1024, "it takes 4 parameters, not %zu", count), 22;
  const float *x = p[0];
  float *y = p[1];
  for (int i = 0; i < VALUE(int, 2); i++) y[i] = VALUE(float, 3) * x[i] + BIAS;
  return 0;
}

FUNCTION(tally) {
  const int *x = p[0];
  int *twice = p[1], *total = p[2], *scratch = p[4], *zeros = p[5];
  for (int i = 0; i < VALUE(int, 3); i++) {
    scratch[i] = 2 * x[i];
    twice[i] = scratch[i] + zeros[i];
    zeros[i] = 1000;
    *total += x[i];
  }
  return 0;
}

typedef struct { double slope; long long offset; } Line;

FUNCTION(reordered) {
  Line line = VALUE(Line, 2);
  *(double *)p[1] = line.slope * VALUE(double, 3) + line.offset + VALUE(signed char, 0);
  return 0;
}

FUNCTION(faulty) {
  const float *x = p[0];
  float *y = p[1];
  int n = VALUE(int, 2), from = VALUE(int, 3), to = VALUE(int, 4), outside = to < 0 || to >= n;
  for (int i = 0; i < n; i++) if (i != from || outside) y[i] = x[i];
  y[to] = x[outside ? from : to] + VALUE(float, 5);
  return 0;
}

FUNCTION(thread_name) {
  return pthread_getname_np(pthread_self(), message, 1024), 1;
}

#ifdef IMPORTS
extern int absent_everywhere(void);
FUNCTION(imports) { return absent_everywhere(); }
#endif
