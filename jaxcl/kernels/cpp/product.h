// The small matrix product in which every convolution spends its time.
#pragma once

#include "vectors.h"

namespace jaxcl {

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr Index kSums = 24;  // Of 32 registers.
#else
constexpr Index kSums = 12;  // Of 16.
#endif
constexpr Index kPanel = 3;

// The left factor, whose numbers are read one at a time. So it may be stored transposed.
struct Scalars {
  const float* data;
  Index row_step, column_step;
};

// A matrix of vectors, in panels of kPanel columns. A product reads each panel from end to end.
struct Panels {
  Vector* data;
  Index rows;

  static constexpr Index size(Index rows, Index columns) {
    return rows * round_up(columns, kPanel);
  }
  Vector& at(Index row, Index column) const {
    return data[(column / kPanel * rows + row) * kPanel + column % kPanel];
  }
};

// A product takes several rows at a time, and runs over the last one. Its left factor and its
// result need this many rows, of which the extra ones may hold anything.
constexpr Index with_spare_rows(Index rows) { return rows + 7; }

// The floats from one row of a left factor to the next. At a multiple of 64, the rows would crowd
// into a few of the cache's sets.
constexpr Index row_step(Index floats) { return floats % 64 ? floats : floats + kCacheLine; }

template <Index kColumns>
void multiply_panel(Scalars a, const Vector* b, Vector* c, Index rows, Index depth, bool add) {
  constexpr Index kRows = std::min<Index>(kSums / kColumns, 8);
  const Vector* next_panel = b + depth * kPanel;  // The first few rows fetch it between them.
  for (Index first = 0; first < rows; first += kRows, c += kRows * kPanel) {
    Vector sums[kRows][kColumns] = {};
    const float* column = a.data + first * a.row_step;
    const Index ahead = first < kPanel * kRows;
#pragma GCC unroll 2
    for (Index k = 0; k < depth; ++k, column += a.column_step) {
      __builtin_prefetch(next_panel += ahead, 0, 2);
      // Were b not volatile, g++ might read it anew for each row, at a third of the speed.
      const volatile Vector* from = b + k * kPanel;
      Vector row[kColumns];
      JAXCL_UNROLL for (Index j = 0; j < kColumns; ++j) row[j] = from[j];
      JAXCL_UNROLL for (Index i = 0; i < kRows; ++i) {
        JAXCL_UNROLL for (Index j = 0; j < kColumns; ++j) {
          sums[i][j] += column[i * a.row_step] * row[j];
        }
      }
    }
    JAXCL_UNROLL for (Index i = 0; i < kRows; ++i) {
      JAXCL_UNROLL for (Index j = 0; j < kColumns; ++j) {
        c[i * kPanel + j] = add ? c[i * kPanel + j] + sums[i][j] : sums[i][j];
      }
    }
  }
}

// c[rows, columns] = a[rows, depth] b[depth, columns], or with `add`, c += a b.
__attribute__((noinline)) inline void multiply(Scalars a, Panels b, Panels c, Index rows,
                                               Index depth, Index columns, bool add = false) {
  for (Index j = 0; j < columns; j += kPanel) {
    const auto panel = columns - j == 1   ? multiply_panel<1>
                       : columns - j == 2 ? multiply_panel<2>
                                          : multiply_panel<kPanel>;
    panel(a, b.data + j * b.rows, c.data + j * c.rows, rows, depth, add);
  }
}

}  // namespace jaxcl
