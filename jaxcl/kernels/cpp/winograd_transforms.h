// From images and windows to Winograd's planes, and back. `M` is one of `winograd_matrices.h`.
#pragma once

#include <type_traits>

#include "convolution.h"
#include "product.h"
#include "tiles.h"
#include "winograd_matrices.h"

namespace jaxcl::winograd {

template <class M>
constexpr Index kPlanes = M::kSide * M::kSide;

// Applies `matrix` down the columns of a square, and then along its rows. `read` and `write` count
// a square's places in reading order.
template <int kFrom, int kTo, Line<kTo> (*matrix)(const Vector (&)[kFrom]), class Read, class Write>
JAXCL_INLINE void transform(const Read& read, const Write& write) {
  Vector half[kTo][kFrom];
  JAXCL_UNROLL for (int j = 0; j < kFrom; ++j) {
    Vector column[kFrom];
    JAXCL_UNROLL for (int i = 0; i < kFrom; ++i) column[i] = read(i * kFrom + j);
    const Line<kTo> line = matrix(column);
    JAXCL_UNROLL for (int i = 0; i < kTo; ++i) half[i][j] = line.at[i];
  }
  JAXCL_UNROLL for (int i = 0; i < kTo; ++i) {
    const Line<kTo> line = matrix(half[i]);
    JAXCL_UNROLL for (int j = 0; j < kTo; ++j) write(i * kTo + j, line.at[j]);
  }
}

// The vectors from one plane to the next. An odd number of cache lines spreads a tile's numbers
// over the cache's sets.
constexpr Index plane_step(Index vectors) {
  constexpr Index line = kCacheLine / kLanes;
  return (ceil_div(vectors, line) | 1) * line;
}

// planes[planes, count, channels] = B' x B
template <class M>
__attribute__((noinline)) void transform_inputs(const Convolution& c, Index first, Index count,
                                                float* planes, Index step) {
  const Index channels = c.x.channels;
  Square<M::kSide> square(c.x);
  Cursor tile = tile_at(c.y, first);
  for (Index t = 0; t < count; ++t, tile.advance()) {
    square.move_to(tile.image, 4 * M::kStride * tile.row - c.down.padding,
                   4 * M::kStride * tile.column - c.across.padding);
    for (Index j = 0; j < vectors(channels); ++j) {
      const Index channel = channel_of(j, channels);
      float* to = planes + t * row_step(channels) + channel;
      transform<M::kSide, M::kSide, M::b_transposed>(
          [&](int place) { return square.read(place, channel); },
          [&](int, Vector v) { store(to, v), to += step * kLanes; });
    }
  }
}

// y = finish(A' planes A)
template <class M>
void transform_outputs(const Images y, const Slice slice, const Finish finish, Index first,
                       Index count, Panels planes, Index step) {
  Cursor tile = tile_at(y, first);
  for (Index t = 0; t < count; ++t, tile.advance()) {
    const Index corner = y.offset(tile.image, 4 * tile.row, 4 * tile.column);
    const Index rows = y.height - 4 * tile.row, columns = y.width - 4 * tile.column;
    const auto write = [&](auto is_whole) __attribute__((always_inline)) {
      for (Index j = 0; j < slice.vectors; ++j) {
        const Vector* from = &planes.at(t, j);
        const Finish::Writer writer = finish.writer(y.data, slice.channel(j));
        transform<M::kSide, 4, M::a_transposed>(
            [&](int place) { return from[place * step]; },
            [&](int place, Vector v) {
              if (is_whole || (place / 4 < rows && place % 4 < columns)) {
                writer.write(corner + y.offset(0, place / 4, place % 4), v);
              }
            });
      }
    };
    // Compiled twice, since the checks would cost a twentieth of a narrow layer.
    rows >= 4 && columns >= 4 ? write(std::true_type{}) : write(std::false_type{});
  }
}

// planes = A y A'
template <class M>
void transform_gradients(const Images& y, const Slice slice, Index first, Index count,
                         Panels planes, Index step) {
  Square<4> square(y);
  Cursor tile = tile_at(y, first);
  for (Index t = 0; t < count; ++t, tile.advance()) {
    square.move_to(tile.image, 4 * tile.row, 4 * tile.column);
    for (Index j = 0; j < slice.vectors; ++j) {
      const Index channel = slice.channel(j);
      Vector* to = &planes.at(t, j);
      transform<4, M::kSide, M::a>([&](int place) { return square.read(place, channel); },
                                   [&](int, Vector v) { *to = v, to += step; });
    }
  }
}

// planes = G w G', for one panel of `count` inputs from `first`.
template <class M>
__attribute__((noinline)) void transform_window(const Window w, const Slice panel, Index first,
                                                Index count, Vector* planes, Index step) {
  for (Index input = 0; input < count; ++input) {
    for (Index j = 0; j < panel.vectors; ++j) {
      const float* from = w.data + w.offset(0, 0, first + input) + panel.channel(j);
      Vector* to = planes + input * kPanel + j;
      transform<3, M::kSide, M::g>(
          [&](int tap) {
            __builtin_prefetch(from + w.offset(0, tap, 4));
            return load(from + w.offset(0, tap, 0));
          },
          [&](int, Vector v) { *to = v, to += step; });
    }
  }
}

// w = G' planes G, likewise.
template <class M>
__attribute__((noinline)) void transform_sums(const Window w, const Slice panel, Index first,
                                              Index count, const Vector* planes, Index step) {
  for (Index input = 0; input < count; ++input) {
    for (Index j = 0; j < panel.vectors; ++j) {
      const Vector* from = planes + input * kPanel + j;
      float* to = w.data + w.offset(0, 0, first + input) + panel.channel(j);
      transform<M::kSide, 3, M::g_transposed>(
          [&](int place) { return from[place * step]; },
          [&](int tap, Vector v) { store(to + w.offset(0, tap, 0), v); });
    }
  }
}

}  // namespace jaxcl::winograd
