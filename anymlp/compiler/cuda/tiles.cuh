// Vector loads, copies and register tiles, for the generated kernels. Every size and stride is a constant.

#define INLINE __device__ __forceinline__
#define UNROLLED _Pragma("unroll") for

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector { T at[N]; };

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

  template <int COUNT, int K>
  INLINE void read(T (&values)[COUNT][K], int k) const {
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

INLINE unsigned to_tf32(float x) {
  unsigned rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(x));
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
  UNROLLED (int i = 0; i < M; i += 2)
    UNROLLED (int j = 0; j < N; j += 2)
      asm volatile(
          "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(sums[i][j]), "+f"(sums[i][j + 1]), "+f"(sums[i + 1][j]), "+f"(sums[i + 1][j + 1])
          : "r"(a[i][0]), "r"(a[i + 1][0]), "r"(a[i][1]), "r"(a[i + 1][1]), "r"(b[j / 2][0]), "r"(b[j / 2][1]));
}

// sums += left @ right, by a whole warp, with the factors rounded to tf32.
template <bool PAIRED, class Sums, class Left, class Right>
INLINE void multiply_tf32(Sums& sums, const Left& left, const Right& right, int lane, int depth) {
  const int whole = depth / 8 * 8;
#pragma unroll 2
  for (int k = 0; k < whole; k += 8) add_tf32_terms<PAIRED, false>(sums, left, right, lane, k, depth);
  if (whole < depth) add_tf32_terms<PAIRED, true>(sums, left, right, lane, whole, depth);
}
