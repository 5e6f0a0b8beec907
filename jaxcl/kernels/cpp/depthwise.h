// A window for each channel, [height, width, 1, channels]. Memory bounds these, and not arithmetic.
#pragma once

#include "convolution.h"
#include "team.h"
#include "tiles.h"

namespace jaxcl::depthwise {

constexpr Index kMostTaps = 49;

inline bool suits(const Convolution& c) { return c.w.inputs == 1 && c.x.channels > 1; }

// The taps with which one output meets an input, and those inputs.
struct Taps {
  Index count = 0, tap[kMostTaps];
  const float* input[kMostTaps];

  JAXCL_INLINE Taps(const Convolution& c, const Cursor& output) {
    const Phase down = Phase::of(c.down, c.w.height, output.row);
    const Phase across = Phase::of(c.across, c.w.width, output.column);
    for (Index i = 0; i < down.taps; ++i) {
      for (Index j = 0; j < across.taps; ++j) {
        if (!c.x.has(down.start + i, across.start + j)) continue;
        const Index row = down.first_tap + i * c.down.dilation;
        tap[count] = row * c.w.width + across.first_tap + j * c.across.dilation;
        input[count++] = c.x.at(output.image, down.start + i, across.start + j);
      }
    }
  }
};

// Four neighbouring outputs of a 3 x 3 window, in one vector of channels. Each input is read once.
template <int kStride, int kSide>
JAXCL_INLINE void add_row(Vector (&sums)[4], const Square<kSide>& x, int row, const Window& w,
                          Index channel) {
  JAXCL_UNROLL for (int i = 0; i < 3; ++i) {
    Vector inputs[kSide];
    JAXCL_UNROLL for (int j = 0; j < kSide; ++j) {
      inputs[j] = x.read((row * kStride + i) * kSide + j, channel);
    }
    JAXCL_UNROLL for (int j = 0; j < 3; ++j) {
      const Vector tap = load(w.data + (3 * i + j) * w.outputs + channel);
      JAXCL_UNROLL for (int k = 0; k < 4; ++k) sums[k] += inputs[k * kStride + j] * tap;
    }
  }
}

template <int kStride>
void forward_by_tiles(const Team& team, const Convolution& c, const Finish& shared) {
  team.in_blocks(tiles_of(c.y), ceil_div(1 << 12, c.y.channels), [&](Index first, Index count) {
    const Images y = c.y;  // Copies, which no store can change, stay in registers.
    const Window w = c.w;
    const Finish finish = shared;
    Square<3 * kStride + 3> x(c.x);
    Cursor tile = tile_at(y, first);
    for (Index t = 0; t < count; ++t, tile.advance()) {
      x.move_to(tile.image, 4 * kStride * tile.row - c.down.padding,
                4 * kStride * tile.column - c.across.padding);
      const Index rows = std::min<Index>(4, y.height - 4 * tile.row);
      const Index columns = y.width - 4 * tile.column;
      for (Index row = 0; row < rows; ++row) {
        const Index start = y.offset(tile.image, 4 * tile.row + row, 4 * tile.column);
        for (Index j = 0; j < vectors(y.channels); ++j) {
          const Index channel = channel_of(j, y.channels);
          Vector sums[4] = {};
          add_row<kStride>(sums, x, row, w, channel);
          const Finish::Writer writer = finish.writer(y.data, channel);
          JAXCL_UNROLL for (int k = 0; k < 4; ++k) {
            if (k < columns) writer.write(start + k * y.channels, sums[k]);
          }
        }
      }
    }
  });
}

inline void forward(const Team& team, const Convolution& shared, const Finish& finish) {
  if (shared.is_three_by_three(1)) return forward_by_tiles<1>(team, shared, finish);
  if (shared.is_three_by_three(2)) return forward_by_tiles<2>(team, shared, finish);
  const Images y = shared.y;
  team.in_blocks(
      y.count * y.pixels(), ceil_div(1 << 15, y.channels), [&](Index first, Index count) {
        const Convolution c = shared;  // A copy, which no store can change, stays in registers.
        Cursor output(y.height, y.width, first);
        for (Index at = first; at < first + count; ++at, output.advance()) {
          const Taps taps(c, output);
          for (Index j = 0; j < vectors(y.channels); j += 4) {
            Index channel[4];
            JAXCL_UNROLL for (Index k = 0; k < 4; ++k) channel[k] = channel_of(j + k, y.channels);
            Vector sums[4] = {};
            for (Index t = 0; t < taps.count; ++t) {
              const float* w = c.w.data + taps.tap[t] * y.channels;
              JAXCL_UNROLL for (Index k = 0; k < 4; ++k) {
                sums[k] += load(taps.input[t] + channel[k]) * load(w + channel[k]);
              }
            }
            JAXCL_UNROLL for (Index k = 0; k < 4; ++k) {
              finish.writer(y.data, channel[k]).write(at * y.channels, sums[k]);
            }
          }
        }
      });
}

inline void window_gradient(const Team& team, const Convolution& c) {
  const Images y = c.y;
  const Index columns = vectors(y.channels), size = c.w.height * c.w.width * columns;
  team.sum(y.count * y.pixels(), 64, 1, c.w.data, c.w.size(),
           [&, y, columns](Index first, Index count, Index, float* part) {
             const Scratch sums(size);
             std::fill_n(sums.vectors(), size, Vector{});
             Cursor output(y.height, y.width, first);
             for (Index at = first; at < first + count; ++at, output.advance()) {
               const Taps taps(c, output);
               const float* of_y = y.data + at * y.channels;
               for (Index t = 0; t < taps.count; ++t) {
                 Vector* sum = sums.vectors() + taps.tap[t] * columns;
                 const float* x = taps.input[t];
                 for (Index j = 0; j < columns; ++j) {
                   const Index channel = channel_of(j, y.channels);
                   sum[j] += load(x + channel) * load(of_y + channel);
                 }
               }
             }
             for (Index i = 0; i < size; ++i) {
               store(part + i / columns * y.channels + channel_of(i % columns, y.channels),
                     sums.vectors()[i]);
             }
           });
}

}  // namespace jaxcl::depthwise
