// A dense layer whose inputs are mostly background, as handwritten digits are.
//
// A row's least number counts as its background b. Then x w = b (the sum of w's rows) + (x - b) w,
// and the second term needs only the rows of w where x stands out.
#pragma once

#include <memory>

#include "team.h"
#include "vectors.h"

namespace jaxcl::sparse {

// A piece of w, of kDepth rows by kWidth vectors, stays in the first cache while x passes it.
constexpr Index kWidth = std::min<Index>(10, 80 / kLanes), kDepth = 96;
constexpr Index kGroup = 32, kTask = 10 * kGroup;  // Rows of x.

inline float least(const float* x, Index count) {
  Vector lanes = load(x);
  for (Index j = 1; j < vectors(count); ++j) {
    const Vector next = load(x + channel_of(j, count));
    lanes = next < lanes ? next : lanes;
  }
  float result = lanes[0];
  for (Index i = 1; i < kLanes; ++i) result = std::min<float>(result, lanes[i]);
  return result;
}

// What stands out in kGroup rows and kDepth columns of x, row after row.
struct Piece {
  struct Entry {
    std::int32_t offset;  // Of its row in a piece of w.
    float value;
  };
  std::int32_t ends[kGroup];
  Entry entries[kGroup * kDepth];

  void fill(const float* x, const float* background, Index rows, Index columns, Index step) {
    std::int32_t end = 0;
    for (Index i = 0; i < rows; ends[i++] = end) {
      const float *row = x + i * step, own = background[i];
      JAXCL_UNROLL for (std::int32_t k = 0; k < columns; ++k) {  // A branch would be mispredicted.
        entries[end] = {k * static_cast<std::int32_t>(kWidth), row[k] - own};
        end += !(row[k] <= own);
      }
    }
  }

  // sums[rows, kWidth] += this w
  void add_product(const Vector* w, Vector* sums, Index rows) const {
    const Entry* entry = entries;
    for (Index i = 0; i < rows; ++i, sums += kWidth) {
      Vector own[kWidth];
      JAXCL_UNROLL for (Index j = 0; j < kWidth; ++j) own[j] = sums[j];
      for (const Entry* end = entries + ends[i]; entry < end; ++entry) {
        const Vector* row = w + entry->offset;
        JAXCL_UNROLL for (Index j = 0; j < kWidth; ++j) own[j] += entry->value * row[j];
      }
      JAXCL_UNROLL for (Index j = 0; j < kWidth; ++j) sums[j] = own[j];
    }
  }
};

// y[rows, outputs] = x[rows, inputs] w[inputs, outputs]
inline void multiply(const Team& team, const float* x, const float* w, float* y, Index rows,
                     Index inputs, Index outputs) {
  const Index groups = ceil_div(rows, kGroup), depths = ceil_div(inputs, kDepth);
  const std::unique_ptr<Piece[]> pieces(new Piece[groups * depths]);
  const std::unique_ptr<float[]> background(new float[rows]);
  team.each(groups, [&](Index group) {
    const Index first = group * kGroup, count = std::min(kGroup, rows - first);
    for (Index i = first; i < first + count; ++i) background[i] = least(x + i * inputs, inputs);
    for (Index d = 0; d < depths; ++d) {
      pieces[d * groups + group].fill(x + first * inputs + d * kDepth, &background[first], count,
                                      std::min(kDepth, inputs - d * kDepth), inputs);
    }
  });

  const Index panels = ceil_div(vectors(outputs), kWidth);
  // Each task packs its part of w anew, so there are few, but an even number for the threads.
  const Index most = ceil_div(groups, round_up(ceil_div(rows, kTask), 2)) * kGroup;
  team.each(panels * ceil_div(rows, most), [&](Index task) {
    const Index panel = task % panels, first = task / panels * most;
    const Index count = std::min(most, rows - first);
    Vector packed[kDepth * kWidth], sums[kTask * kWidth], totals[kWidth] = {};
    std::fill_n(sums, count * kWidth, Vector{});
    Index channels[kWidth];
    for (Index j = 0; j < kWidth; ++j) channels[j] = channel_of(panel * kWidth + j, outputs);
    for (Index d = 0; d < depths; ++d) {
      for (Index k = 0; k < std::min(kDepth, inputs - d * kDepth); ++k) {
        const float* row = w + (d * kDepth + k) * outputs;
        JAXCL_UNROLL for (Index j = 0; j < kWidth; ++j) {
          totals[j] += packed[k * kWidth + j] = load(row + channels[j]);
        }
      }
      for (Index i = 0; i < count; i += kGroup) {
        const Piece& piece = pieces[d * groups + (first + i) / kGroup];
        piece.add_product(packed, sums + i * kWidth, std::min(kGroup, count - i));
      }
    }
    for (Index i = 0; i < count; ++i) {
      float* row = y + (first + i) * outputs;
      JAXCL_UNROLL for (Index j = 0; j < kWidth; ++j) {
        store(row + channels[j], sums[i * kWidth + j] + background[first + i] * totals[j]);
      }
    }
  });
}

}  // namespace jaxcl::sparse
