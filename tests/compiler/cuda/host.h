// Lets CUDA kernel text run on the host. The threads of a warp are coroutines that meet at shuffles and
// barriers. One runs as far as it can before the next starts, so a missing barrier shows.
#include <ucontext.h>

#define __global__
#define __launch_bounds__(...)

struct Index { unsigned x; };
extern Index blockIdx, threadIdx;
unsigned long long exchange(unsigned mask, unsigned long long value, int gap);

inline void __syncwarp(unsigned mask) { exchange(mask, 0, 0); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline float __shfl_xor_sync(unsigned mask, float value, int gap) {
  return __int_as_float(exchange(mask, __builtin_bit_cast(unsigned, value), gap));
}
inline double __shfl_xor_sync(unsigned mask, double value, int gap) {
  return __longlong_as_double(exchange(mask, __builtin_bit_cast(long long, value), gap));
}

// <math.h> would take longer to compile than the kernels.
#define ONE(name) extern "C" double name(double); extern "C" float name##f(float);
#define TWO(name) extern "C" double name(double, double); extern "C" float name##f(float, float);
ONE(fabs) ONE(sqrt) ONE(floor) ONE(ceil) ONE(rint) ONE(trunc) ONE(exp) ONE(expm1) ONE(log) ONE(log1p)
ONE(sin) ONE(cos) ONE(tan) ONE(sinh) ONE(cosh) ONE(tanh) ONE(asin) ONE(acos) ONE(atan)
ONE(asinh) ONE(acosh) ONE(atanh) TWO(pow) TWO(hypot) TWO(copysign) TWO(atan2)

Index blockIdx, threadIdx;
static struct Lane { ucontext_t context; bool done; long meetings; unsigned long long offered[2]; } lanes[32];
static char stacks[32][1 << 16];
static ucontext_t scheduler;
static bool moved, misused;
static struct { void (*kernel)(char*, int, int); char* memory; int ahead, rows; } call;

unsigned long long exchange(unsigned mask, unsigned long long value, int gap) {
  const int me = threadIdx.x % 32;
  const long meeting = ++lanes[me].meetings;
  lanes[me].offered[meeting % 2] = value;
  moved = true;
  misused |= !(mask >> me & mask >> (me ^ gap) & 1);
  for (int other = 0; other < 32; ++other)
    while (mask >> other & 1 && lanes[other].meetings < meeting) swapcontext(&lanes[me].context, &scheduler);
  return lanes[me ^ gap].offered[meeting % 2];
}

static void run_thread() {
  call.kernel(call.memory, call.ahead, call.rows);
  lanes[threadIdx.x % 32].done = moved = true;
}

// Returns 0, or 1 if threads waited for one that never came or lay outside their mask.
extern "C" int launch(void (*kernel)(char*, int, int), int blocks, int threads, char* memory, int ahead, int rows) {
  call = {kernel, memory, ahead, rows};
  misused = false;
  for (blockIdx.x = blocks; blockIdx.x--;)
    for (int first = 0; first < threads; first += 32) {
      const int count = threads - first < 32 ? threads - first : 32;
      for (int i = 0; i < count; ++i) {
        lanes[i].done = lanes[i].meetings = 0;
        if (!lanes[i].context.uc_link) getcontext(&lanes[i].context);
        lanes[i].context.uc_stack = {stacks[i], 0, sizeof stacks[i]};
        lanes[i].context.uc_link = &scheduler;
        makecontext(&lanes[i].context, run_thread, 0);
      }
      for (int running = count; running;) {
        moved = false;
        for (int i = count; i--;)
          if (!lanes[i].done) {
            threadIdx.x = first + i;
            swapcontext(&scheduler, &lanes[i].context);
            running -= lanes[i].done;
          }
        if (!moved) return 1;
      }
    }
  return misused;
}
