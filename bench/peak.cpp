// Prints how many f32 multiply-adds one processor can do in a second, in the widest vectors that
// this is compiled for. No fusion can compute its low-rank product faster than that.
#include <algorithm>
#include <chrono>
#include <cstdio>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
typedef float Vec __attribute__((vector_size(kLanes * 4)));

// Enough independent sums to hide the latency, and few enough to stay in registers.
constexpr int kSums = kLanes == 8 ? 12 : 24;
constexpr int kRounds = 100'000;

// The compiler cannot know these, so it must do the arithmetic.
volatile float factor = 0.5f, result;

int main() {
  double best = 1e9;
  for (int attempt = 0; attempt < 500; ++attempt) {
    const Vec half = Vec{} + factor;
    Vec sums[kSums];
    for (Vec& sum : sums) {
      sum = Vec{} + factor;
    }
    const auto start = std::chrono::steady_clock::now();
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 24
      for (Vec& sum : sums) {
        sum = sum * half + half;
      }
    }
    Vec total{};
#pragma GCC unroll 24
    for (const Vec& sum : sums) {
      total += sum;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      result = total[lane];
    }
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    best = std::min(best, elapsed.count());
  }
  std::printf("%.0f\n", double{kRounds} * kSums * kLanes / best);
}
