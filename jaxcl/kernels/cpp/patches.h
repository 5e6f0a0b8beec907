// Any window and stride: copy out what a block of outputs reads, and multiply by the window.
#pragma once

#include <cstring>

#include "convolution.h"
#include "product.h"
#include "team.h"

namespace jaxcl::patches {

// Runs are short, and a call to memcpy would cost more than they do.
template <Index kAtOnce = kLanes>
JAXCL_INLINE void copy(float* to, const float* from, Index count) {
  if constexpr (kAtOnce > 1) {
    if (count < kAtOnce) return copy<kAtOnce / 2>(to, from, count);
  }
  typedef float Piece __attribute__((vector_size(kAtOnce * sizeof(float)), may_alias, aligned(4)));
  const auto move = [=](Index i) {
    *reinterpret_cast<Piece*>(to + i) = *reinterpret_cast<const Piece*>(from + i);
  };
  for (Index i = 0; i < count - kAtOnce; i += kAtOnce) move(i);
  move(count - kAtOnce);
}

// to[count, taps down, taps across, channels], with a `row_step` for each output.
__attribute__((noinline)) inline void gather(const Images x, Phase down, Phase across,
                                             Cursor output, Index count, float* patches) {
  const Index run = across.taps * x.channels, step = row_step(run * down.taps);
  for (Index t = 0; t < count && run * down.taps > 0; ++t, output.advance()) {
    float* to = patches + t * step;
    const Index top = down.start + output.row * down.stride;
    const Index left = across.start + output.column * across.stride;
    if (x.has(top, left) && x.has(top + down.taps - 1, left + across.taps - 1)) {
      const float* from = x.at(output.image, top, left);
      for (Index i = 0; i < down.taps; ++i, to += run)
        copy(to, from + i * x.width * x.channels, run);
      continue;
    }
    const Index from = std::max<Index>(left, 0), end = std::min(left + across.taps, x.width);
    const Index inside = (end - from) * x.channels, skipped = (from - left) * x.channels;
    Index at = x.offset(output.image, top, from);
    for (Index row = top; row < top + down.taps; ++row, to += run, at += x.width * x.channels) {
      const bool has_row = 0 <= row && row < x.height;
      if (!has_row || inside < run) std::memset(to, 0, run * sizeof(float));
      if (has_row && inside > 0) copy(to + skipped, x.data + at, inside);
    }
  }
}

// A slice of the rows of a matrix, into `to` from its row `first`.
inline void pack(const float* from, Index rows, const Slice slice, Panels to, Index first) {
  for (Index j = 0; j < slice.vectors; j += kPanel) {
    const Index count = std::min(kPanel, slice.vectors - j);
    Vector* panel = &to.at(first, j);
    for (Index i = 0; i < rows; ++i, panel += kPanel) {
      for (Index k = 0; k < count; ++k)
        panel[k] = load(from + i * slice.channels + slice.channel(j + k));
    }
  }
}

constexpr Index kBlock = 48;  // Outputs.

// Writes each row of `sums` to its offset in y, unless that is negative.
__attribute__((noinline)) inline void write(Panels sums, const Index* offsets, Index count,
                                            const Slice slice, const Finish finish, float* y) {
  for (Index first = 0; first < count; first += 8) {  // So few that y is written in order.
    for (Index j = 0; j < slice.vectors; ++j) {
      const Finish::Writer writer = finish.writer(y, slice.channel(j));
      const Vector* from = &sums.at(0, j);
      for (Index t = first; t < std::min<Index>(first + 8, count); ++t) {
        if (offsets[t] >= 0) writer.write(offsets[t], from[t * kPanel]);
      }
    }
  }
}

inline void forward_slice(const Team& team, const Convolution& c, const Finish& finish,
                          const Slice slice) {
  const Window w = c.w;
  const Images y = c.y;
  const Index columns = slice.vectors, depth = w.height * w.width * w.inputs;
  const Scratch window(Panels::size(depth, columns));

  // The phases share out the window's taps, and each has its own as one matrix.
  const auto each_phase = [&](const auto& visit) {
    Vector* own = window.vectors();
    for (Index i = 0; i < c.down.dilation; ++i) {
      for (Index j = 0; j < c.across.dilation; ++j) {
        const Phase down = Phase::of(c.down, w.height, i), across = Phase::of(c.across, w.width, j);
        const Panels taps{own, down.taps * across.taps * w.inputs};
        visit(i, j, down, across, taps);
        own += Panels::size(taps.rows, columns);
      }
    }
  };
  team.each(slice.panels(), [&](Index panel) {
    each_phase([&](Index, Index, Phase down, Phase across, Panels taps) {
      for (Index tap = 0; tap < down.taps * across.taps; ++tap) {
        const Index row = down.first_tap + tap / across.taps * c.down.dilation;
        const Index column = across.first_tap + tap % across.taps * c.across.dilation;
        pack(w.data + w.offset(row, column, 0), w.inputs, slice.panel(panel),
             {&taps.at(0, panel * kPanel), taps.rows}, tap * w.inputs);
      }
    });
  });

  const Index height = ceil_div(y.height, c.down.dilation);
  const Index width = ceil_div(y.width, c.across.dilation);
  team.in_blocks(y.count * height * width, 4 * kBlock, [&](Index first, Index outputs) {
    const Index rows = with_spare_rows(kBlock);
    const Scratch patches(vectors(rows * (depth + kCacheLine))),
        products(Panels::size(rows, columns));
    const Panels sums{products.vectors(), rows};
    for (Index done = 0; done < outputs; done += kBlock) {
      const Index count = std::min(kBlock, outputs - done);
      each_phase([&](Index i, Index j, Phase down, Phase across, Panels taps) {
        Cursor output(height, width, first + done);
        gather(c.x, down, across, output, count, patches.floats());
        multiply({patches.floats(), row_step(taps.rows), 1}, taps, sums, count, taps.rows, columns);
        Index offsets[kBlock];
        for (Index t = 0; t < count; ++t, output.advance()) {
          const Index row = i + output.row * c.down.dilation;
          const Index column = j + output.column * c.across.dilation;
          offsets[t] = y.has(row, column) ? y.offset(output.image, row, column) : -1;
        }
        write(sums, offsets, count, slice, finish, y.data);
      });
    }
  });
}

inline void forward(const Team& team, const Convolution& c, const Finish& finish) {
  const Slices slices(c.w.outputs, c.w.size() / c.w.outputs);
  for (Index i = 0; i < slices.count(); ++i) forward_slice(team, c, finish, slices.at(i));
}

// part = the sum over some outputs of patch' y. The image is not dilated.
inline void gradient_slice(const Convolution& c, const Slice slice, Index first, Index outputs,
                           Index block, float* part) {
  const Images y = c.y;
  const Index columns = slice.vectors, depth = c.w.size() / y.channels;
  const Index rows = with_spare_rows(depth);
  const Phase down = Phase::of(c.down, c.w.height, 0), across = Phase::of(c.across, c.w.width, 0);
  const Scratch patches(vectors(with_spare_rows(block * row_step(depth))));
  const Scratch packed(Panels::size(block, columns)), products(Panels::size(rows, columns));
  const Panels sums{products.vectors(), rows};
  for (Index done = 0; done < outputs; done += block) {
    const Index count = std::min(block, outputs - done);
    const Panels gradients{packed.vectors(), count};
    gather(c.x, down, across, {y.height, y.width, first + done}, count, patches.floats());
    pack(y.data + (first + done) * y.channels, count, slice, gradients, 0);
    multiply({patches.floats(), 1, row_step(depth)}, gradients, sums, depth, count, columns,
             done > 0);
  }
  for (Index i = 0; i < depth; ++i) {
    for (Index j = 0; j < columns; ++j)
      store(part + i * y.channels + slice.channel(j), sums.at(i, j));
  }
}

inline void window_gradient(const Team& team, const Convolution& c) {
  const Slices slices(c.w.outputs, c.w.size() / c.w.outputs, 1 << 18);
  const Index block = 64;
  team.sum(c.y.count * c.y.pixels(), 4 * block, slices.count(), c.w.data, c.w.size(),
           [&](Index first, Index outputs, Index slice, float* part) {
             gradient_slice(c, slices.at(slice), first, outputs, block, part);
           });
}

}  // namespace jaxcl::patches
