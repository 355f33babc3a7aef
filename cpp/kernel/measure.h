// Measures how much of an update was stored.
#pragma once

#include "simd.h"

namespace lorafuse::kernel {
namespace {

// Running sums of the inner products in `Totals`.
struct Measure {
  void add(Vec weight, Vec change, Vec stored) {
    const Vec moved = stored - weight, off = moved - change;
    kept = fma(moved, change, kept);
    update = fma(change, change, update);
    error = fma(off, off, error);
    watch(off);
  }

  // Zero times infinity or NaN is NaN, and stays so.
  void watch(Vec stored) { poison = fma(stored, Vec{}, poison); }

  // A mask may hold infinities. Only a value that a change of type made infinite is a fault.
  void watch_cast(Vec weight, Vec stored) { watch(select(weight - weight == 0, stored, Vec{})); }

  // Adds the first `lanes` lanes to the totals.
  void finish(Totals& totals, size_t lanes = kLanes) const {
    totals.kept += total(kept, lanes);
    totals.update += total(update, lanes);
    totals.error += total(error, lanes);
    totals.finite &= total(poison, lanes) == 0;
  }

  Vec kept{}, update{}, error{}, poison{};
};

// Subtracting the negation keeps a weight of -0 as it is when the change is zero.
inline Vec apply(Vec weight, Vec change) { return weight - (Vec{} - change); }

}  // namespace
}  // namespace lorafuse::kernel
