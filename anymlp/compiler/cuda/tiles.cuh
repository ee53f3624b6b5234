// Vector loads, copies and register tiles, for the generated kernels. Every size and stride is a constant.

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll") for

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector { T at[N]; };

// A control block that is passed by value.
template <int N>
struct Words {
  long long at[N];
  INLINE long long operator[](int i) const { return at[i]; }
};

// Looks at this thread's share of the numbers.
template <class T>
INLINE bool has_non_finite(const char* start, const char* stop) {
  bool found = false;
#pragma unroll 4
  for (T* at = (T*)start + blockIdx.x * blockDim.x + threadIdx.x; at < (T*)stop; at += gridDim.x * blockDim.x)
    found |= !isfinite(*at);
  return found;
}

// An address from the control block, of which the compiler cannot know that it is global.
template <class T>
INLINE T* in_global(long long address) { return (T*)__cvta_global_to_generic(address); }

// N elements that lie STRIDE apart, WIDTH of them to an instruction.
template <int N, auto STRIDE, int WIDTH, class T>
INLINE Vector<T, N> load(const T* from) {
  Vector<T, N> values;
  UNROLLED (int i = 0; i < N; i += WIDTH) {
    const Vector<T, WIDTH> piece = *(const Vector<T, WIDTH>*)(from + i * STRIDE);
    UNROLLED (int e = 0; e < WIDTH; e++) values.at[i + e] = piece.at[e];
  }
  return values;
}

template <auto STRIDE, int WIDTH, class T, int N>
INLINE void store(T* to, const Vector<T, N>& values) {
  UNROLLED (int i = 0; i < N; i += WIDTH) {
    Vector<T, WIDTH> piece;
    UNROLLED (int e = 0; e < WIDTH; e++) piece.at[e] = values.at[i + e];
    *(Vector<T, WIDTH>*)(to + i * STRIDE) = piece;
  }
}

// bfloat16 is only stored. A load widens it, and a store rounds to nearest.
struct bf16 { unsigned short bits; };

template <int N, auto STRIDE, int WIDTH>
INLINE Vector<float, N> load(const bf16* from) {
  Vector<float, N> values;
  if constexpr (WIDTH == 1) {
    UNROLLED (int i = 0; i < N; i++) values.at[i] = __uint_as_float((unsigned)from[i * STRIDE].bits << 16);
  } else {
    const auto pairs = load<N / 2, 1, WIDTH / 2>((const unsigned*)from);
    UNROLLED (int i = 0; i < N; i++)
      values.at[i] = __uint_as_float(i % 2 ? pairs.at[i / 2] & 0xffff0000 : pairs.at[i / 2] << 16);
  }
  return values;
}

INLINE unsigned to_bf16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <auto STRIDE, int WIDTH, int N>
INLINE void store(bf16* to, const Vector<float, N>& values) {
  if constexpr (WIDTH == 1) {
    UNROLLED (int i = 0; i < N; i++) to[i * STRIDE].bits = to_bf16(values.at[i], 0);
  } else {
    Vector<unsigned, N / 2> pairs;
    UNROLLED (int i = 0; i < N / 2; i++) pairs.at[i] = to_bf16(values.at[2 * i], values.at[2 * i + 1]);
    store<1, WIDTH / 2>((unsigned*)to, pairs);
  }
}

// From global to shared memory. The thread goes on, and the copy is complete after `finish_copies`.
template <int N, class T>
INLINE void start_copy(T* to, const T* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
               :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from)),
                  "n"(N * sizeof(T)) : "memory");
#else
  store<1, N>(to, load<N, 1, N>(from));
#endif
}

INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// The thread's number, counted from the warp at which a nest starts. It is read anew each time, or else the
// addresses of all nests would be worked out ahead of the loop over tiles, and fill the registers.
template <int FIRST, int THREADS>
INLINE unsigned thread_from() {
  unsigned number;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
  return (number + THREADS - FIRST) % THREADS;
}

// Hides that a number is the same as before. A matrix is copied in the forward and in the backward pass, and the
// compiler would keep each thread's addresses in registers from one to the other.
INLINE unsigned afresh(unsigned thread) { return __shfl_sync(~0u, thread, thread % 32); }

// Hides how small an index is. The compiler would work with it in 16 bits, and convert back and forth.
INLINE int as_int(unsigned index) {
  asm("" : "+r"(index));
  return index;
}

// A thread's rows or columns come in runs of neighbours. This is how far the i-th lies from the first.
template <int RUN, int SPACING>
INLINE int spread(int i) { return i / RUN * SPACING + i % RUN; }

// One thread's view of a factor. Its lines are rows of the left factor, or columns of the right one.
template <class T, auto LINE_STRIDE, auto DEPTH_STRIDE, int RUN, int SPACING, int DEPTH_WIDTH, bool CLAMP>
struct Factor {
  const T* start;
  int first, lines;

  template <class Value, int COUNT, int K>
  INLINE void read(Value (&values)[COUNT][K], int k) const {
    UNROLLED (int i = 0; i < COUNT; i += RUN) {
      const int line = first + spread<RUN, SPACING>(i);
      const T* at = start + (CLAMP ? min(line, (lines - 1) / RUN * RUN) : line) * LINE_STRIDE + k * DEPTH_STRIDE;
      if constexpr (RUN == 1) {
        const auto along = load<K, DEPTH_STRIDE, (K < DEPTH_WIDTH ? K : DEPTH_WIDTH)>(at);
        UNROLLED (int d = 0; d < K; d++) values[i][d] = along.at[d];
      } else {
        UNROLLED (int d = 0; d < K; d++) {
          const auto across = load<RUN, 1, RUN>(at + d * DEPTH_STRIDE);
          UNROLLED (int e = 0; e < RUN; e++) values[i + e][d] = across.at[e];
        }
      }
    }
  }
};

// A factor whose elements are all the same.
template <class T>
struct Uniform {
  T value;

  template <int COUNT, int K>
  INLINE void read(T (&values)[COUNT][K], int) const {
    UNROLLED (int i = 0; i < COUNT * K; i++) values[i / K][i % K] = value;
  }
};

template <int K, class T, int M, int N, class Left, class Right>
INLINE void add_terms(T (&sums)[M][N], const Left& left, const Right& right, int k) {
  T a[M][K], b[N][K];
  left.read(a, k);
  right.read(b, k);
  UNROLLED (int d = 0; d < K; d++)
    UNROLLED (int i = 0; i < M; i++)
      UNROLLED (int j = 0; j < N; j++) sums[i][j] += a[i][d] * b[j][d];
}

// sums += left @ right, over this lane's share of the depth, K terms at a time.
template <int K, int LANES, int UNROLL, class Sums, class Left, class Right>
INLINE void multiply(Sums& sums, const Left& left, const Right& right, int lane, int depth) {
  const int whole = depth / (K * LANES) * (K * LANES);
#pragma unroll UNROLL
  for (int k = 0; k < whole; k += K * LANES) add_terms<K>(sums, left, right, k + lane * K);
  if (whole < depth) {
#pragma unroll 1
    for (int k = whole + lane; k < depth; k += LANES) add_terms<1>(sums, left, right, k);
  }
}

template <int LANES, int GAP, class T, int M, int N>
INLINE void add_across_lanes(T (&sums)[M][N]) {
  UNROLLED (int gap = GAP; gap < GAP * LANES; gap *= 2)
    UNROLLED (int i = 0; i < M * N; i++) sums[i / N][i % N] += __shfl_xor_sync(~0u, sums[i / N][i % N], gap);
}

// Tensor cores. Which row or depth a lane stands for is ours to choose, as long as both factors and the
// results agree. Half a warp takes the even rows, so that its pairs of floats fall on different banks.
INLINE int mma_row(unsigned lane) { return lane / 4 % 4 * 2 + lane / 16; }

// sums += a @ b, for fragments of eight lines each. It is a macro, since an instruction must be a literal.
#define MMA(FORM)                                                                                         \
  UNROLLED (int i = 0; i < M; i += 2)                                                                     \
    UNROLLED (int j = 0; j < N; j += 2)                                                                   \
      asm volatile("mma.sync.aligned." FORM " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"      \
                   : "+f"(sums[i][j]), "+f"(sums[i][j + 1]), "+f"(sums[i + 1][j]), "+f"(sums[i + 1][j + 1]) \
                   : "r"(a[i][0]), "r"(a[i + 1][0]), "r"(a[i][1]), "r"(a[i + 1][1]), "r"(b[j / 2][0]),    \
                     "r"(b[j / 2][1]))

INLINE unsigned to_tf32(float x) {
  unsigned rounded;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));  // one instruction, where the other takes two
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
#endif
  return rounded;
}

// A lane's two of the eight terms from k on. PAIRED makes them neighbours, which suits a factor whose lines
// are contiguous. Terms from `depth` on are 0.
template <bool PAIRED, bool IS_LAST, int COUNT, class Matrix>
INLINE void read_fragments(unsigned (&fragments)[COUNT][2], const Matrix& factor, int lane, int k, int depth) {
  const int first = k + lane % 4 * (PAIRED ? 2 : 1);
  if constexpr (PAIRED && !IS_LAST) {
    float values[COUNT][2];
    factor.read(values, first);
    UNROLLED (int i = 0; i < 2 * COUNT; i++) fragments[i / 2][i % 2] = to_tf32(values[i / 2][i % 2]);
  } else {
    UNROLLED (int d = 0; d < 2; d++) {
      const int term = first + d * (PAIRED ? 1 : 4);
      float values[COUNT][1] = {};
      if (!IS_LAST || term < depth) factor.read(values, term);
      UNROLLED (int i = 0; i < COUNT; i++) fragments[i][d] = to_tf32(values[i][0]);
    }
  }
}

template <bool PAIRED, bool IS_LAST, int M, int N, class Left, class Right>
INLINE void add_tf32_terms(float (&sums)[M][N], const Left& left, const Right& right, int lane, int k, int depth) {
  unsigned a[M][2], b[N / 2][2];
  read_fragments<PAIRED, IS_LAST>(a, left, lane, k, depth);
  read_fragments<PAIRED, IS_LAST>(b, right, lane, k, depth);
  MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
}

// sums += left @ right, by a whole warp, with the factors rounded to tf32.
template <bool PAIRED, class Sums, class Left, class Right>
INLINE void multiply_tf32(Sums& sums, const Left& left, const Right& right, int lane, int depth) {
  const int whole = depth / 8 * 8;
#pragma unroll 2
  for (int k = 0; k < whole; k += 8) add_tf32_terms<PAIRED, false>(sums, left, right, lane, k, depth);
  if (whole < depth) add_tf32_terms<PAIRED, true>(sums, left, right, lane, whole, depth);
}

// A warp's view of a factor in bfloat16, in shared memory, of which one of the two strides is 1. With CLAMP,
// the warp has lines past the end, for no result.
template <int LINE_STRIDE, int DEPTH_STRIDE, int LINES, int DEPTH, bool CLAMP>
struct Bf16Factor {
  const bf16* start;
  int first;

  // The 16 terms from k on, of COUNT groups of eight lines. Each lane names one row of one square of 8 x 8,
  // and the squares come in the order in which `mma` wants them in registers.
  template <bool IS_LEFT, int COUNT>
  INLINE void read(unsigned (&fragments)[COUNT][2], int lane, int k) const {
    constexpr bool ALONG = DEPTH_STRIDE == 1;
    const int group = IS_LEFT ? lane / 8 % 2 : lane / 16, half = IS_LEFT ? lane / 16 : lane / 8 % 2;
    int term = k + half * 8 + (ALONG ? 0 : lane % 8);
    if (DEPTH % 16) term = min(term, ALONG ? (DEPTH - 1) / 8 * 8 : DEPTH - 1);
    UNROLLED (int i = 0; i < COUNT; i += 2) {
      int line = first + (i + 1 < COUNT ? i + group : i) * 8 + (ALONG ? lane % 8 : 0);
      if (CLAMP) line = min(line, ALONG ? LINES - 1 : (LINES - 1) / 8 * 8);
      unsigned squares[4];
      load_squares<!ALONG>(squares, start + line * LINE_STRIDE + term * DEPTH_STRIDE, i + 1 < COUNT);
      UNROLLED (int n = 0; n < 4; n++) {
        const int own = i + (IS_LEFT ? n % 2 : n / 2);
        if (own < COUNT) fragments[own][IS_LEFT ? n / 2 : n % 2] = squares[n];
      }
    }
  }

  template <bool TRANSPOSED>
  static INLINE void load_squares(unsigned (&to)[4], const bf16* row, bool takes_four) {
    const unsigned at = __cvta_generic_to_shared(row);
#define LDMATRIX(FORM, REGISTERS) \
  asm volatile("ldmatrix.sync.aligned.m8n8." FORM ".shared.b16 " REGISTERS ", [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(at) : "memory")
    if (takes_four && TRANSPOSED) LDMATRIX("x4.trans", "{%0,%1,%2,%3}");
    else if (takes_four) LDMATRIX("x4", "{%0,%1,%2,%3}");
    else if (TRANSPOSED) LDMATRIX("x2.trans", "{%0,%1}");
    else LDMATRIX("x2", "{%0,%1}");
  }
};

// The terms from `depth` on are whatever lies there, which may be NaN. So both factors get 0 for them.
template <bool IS_LAST, int M, int N, class Left, class Right>
INLINE void add_bf16_terms(float (&sums)[M][N], const Left& left, const Right& right, int lane, int k, int depth) {
  unsigned a[M][2], b[N / 2][2];
  left.template read<true>(a, lane, k);
  right.template read<false>(b, lane, k);
  if constexpr (IS_LAST) {
    UNROLLED (int half = 0; half < 2; half++) {
      const int remaining = depth - (k + half * 8 + lane % 4 * 2);
      const unsigned mask = remaining > 1 ? ~0u : remaining == 1 ? 0xffff : 0;
      UNROLLED (int i = 0; i < M; i++) a[i][half] &= mask;
      UNROLLED (int j = 0; j < N / 2; j++) b[j][half] &= mask;
    }
  }
  MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
}

// sums += left @ right, by a whole warp. The depth is at most DEPTH, and less only in a last, short tile.
template <int DEPTH, class Sums, class Left, class Right>
INLINE void multiply_bf16(Sums& sums, const Left& left, const Right& right, int lane, int depth) {
  int k = 0;
  if (depth == DEPTH) {
#pragma unroll 4
    for (; k + 16 <= DEPTH; k += 16) add_bf16_terms<false>(sums, left, right, lane, k, depth);
  }
#pragma unroll 1
  for (; k < depth; k += 16) add_bf16_terms<true>(sums, left, right, lane, k, depth);
}
