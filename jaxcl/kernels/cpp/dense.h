// A dense layer on thousands of rows, as a transformer's tokens are.
//
// A piece of w stays in the second cache while all rows pass it, a few at a time in the first.
#pragma once

#include <cstring>
#include <numeric>

#include "product.h"
#include "team.h"

namespace jaxcl::dense {

constexpr Index kRows = kSums / kPanel;
constexpr Index kDepth = 48 * kLanes, kWidth = 4 * kPanel;  // Of a piece: its rows and vectors.
constexpr Index kStep = kDepth + kCacheLine;  // Between copied rows, which so share no cache set.
constexpr Index kTask = 2048;                 // Rows of x, at most.

// y[rows, columns] = x w for one panel of w, or with `add`, y += x w. Meanwhile it fetches y, and
// the two rows of x from `later` on, which a later call will need.
__attribute__((noinline)) inline void tile(const float* x, const Vector* w, float* y, Index step,
                                           Index rows, Index depth, Index columns, bool add,
                                           const float* later, Index later_step) {
  Vector sums[kRows][kPanel] = {};
  const auto multiply = [&](Index k) __attribute__((always_inline)) {
    JAXCL_UNROLL for (Index j = 0; j < kPanel; ++j) __builtin_prefetch(w + (k + 8) * kPanel + j);
    JAXCL_UNROLL for (Index i = 0; i < kRows; ++i) {
      JAXCL_UNROLL for (Index j = 0; j < kPanel; ++j) sums[i][j] +=
          x[i * kStep + k] * w[k * kPanel + j];
    }
  };
  Index k = 0;
  for (Index line = 0; k + 4 <= depth; k += 4, ++line) {
    if (line < rows * kPanel)
      __builtin_prefetch(y + line / kPanel * step + line % kPanel * kLanes, 1, 2);
    __builtin_prefetch(later + line % 2 * later_step + line / 4 * kCacheLine, 0, 2);
    JAXCL_UNROLL for (Index u = 0; u < 4; ++u) multiply(k + u);
  }
  for (; k < depth; ++k) multiply(k);
  JAXCL_UNROLL for (Index i = 0; i < kRows; ++i) {
    JAXCL_UNROLL for (Index j = 0; j < kPanel; ++j) {
      float* to = y + i * step + j * kLanes;
      if (i < rows && j < columns) store(to, add ? load(to) + sums[i][j] : sums[i][j]);
    }
  }
}

// y[rows, outputs] = x[rows, inputs] w[inputs, outputs], where the outputs fill whole vectors.
inline void multiply(const Team& team, const float* x, const float* w, float* y, Index rows,
                     Index inputs, Index outputs) {
  // As many tasks for each thread. No sum spans two of them, so no result depends on that.
  const Index pieces = ceil_div(vectors(outputs), kWidth);
  const Index parts = round_up(ceil_div(rows, kTask), team.size() / std::gcd(pieces, team.size()));
  team.each(pieces * parts, [&](Index task) {
    const Index column = task % pieces * kWidth, part = task / pieces;
    const Index columns = std::min(kWidth, vectors(outputs) - column);
    const Index end = rows * (part + 1) / parts;
    const Scratch piece(kDepth * kWidth), copied(vectors(kRows * kStep));
    std::memset(copied.floats(), 0, kRows * kStep * sizeof(float));
    for (Index top = 0; top < inputs; top += kDepth) {
      const Index depth = std::min(kDepth, inputs - top);
      const Panels panels{piece.vectors(), depth};
      for (Index k = 0; k < depth; ++k) {
        const float* from = w + (top + k) * outputs + column * kLanes;
        for (Index j = 0; j < kWidth; ++j) {
          __builtin_prefetch(from + 8 * outputs + j * kLanes, 0, 2);
          panels.at(k, j) = j < columns ? load(from + j * kLanes) : Vector{};
        }
      }
      for (Index first = rows * part / parts; first < end; first += kRows) {
        const Index count = std::min(kRows, end - first);
        for (Index i = 0; i < count; ++i) {
          std::memcpy(copied.floats() + i * kStep, x + (first + i) * inputs + top,
                      depth * sizeof(float));
        }
        for (Index j = 0; j < columns; j += kPanel) {
          const float* later =
              x + std::min(first + kRows + j / kPanel * 2, rows - 1) * inputs + top;
          tile(copied.floats(), &panels.at(0, j), y + first * outputs + (column + j) * kLanes,
               outputs, count, depth, columns - j, top > 0, later, inputs);
        }
      }
    }
  });
}

}  // namespace jaxcl::dense
