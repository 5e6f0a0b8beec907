// 3 x 3 windows with a quarter of the products: F(4 x 4, 3 x 3) of Lavin and Gray (2016).
//
// A tile of 4 x 4 outputs is A' [(G w G') * (B' x B)] A, where x is 6 x 6 and * multiplies number
// by number. Summed over channels, * becomes 36 matrix products, one for each "plane". A block of
// tiles goes through all three stages while it is in the cache.
#pragma once

#include "convolution.h"
#include "product.h"
#include "team.h"

namespace jaxcl::winograd {

constexpr Index kPlanes = 36;

template <int kSize>
struct Line {
  Vector at[kSize];
};

// B', G and A' evaluate polynomials at 0, 1, -1, 2, -2 and infinity, and interpolate them.
JAXCL_INLINE Line<6> b_transposed(const Vector (&d)[6]) {
  const Vector even = d[4] - 4.0f * d[2], odd = d[3] - 4.0f * d[1];
  const Vector near = d[4] - d[2], far = d[3] - d[1];
  return {4.0f * (d[0] - d[2]) + near, even + odd,        even - odd,
          near + 2.0f * far,           near - 2.0f * far, d[5] - d[3] - 4.0f * far};
}

JAXCL_INLINE Line<6> g(const Vector (&d)[3]) {
  const Vector near = (d[0] + d[2]) * (-1.0f / 6), far = d[0] * (1.0f / 24) + d[2] * (1.0f / 6);
  return {d[0] * 0.25f,
          near - d[1] * (1.0f / 6),
          near + d[1] * (1.0f / 6),
          far + d[1] * (1.0f / 12),
          far - d[1] * (1.0f / 12),
          d[2]};
}

JAXCL_INLINE Line<4> a_transposed(const Vector (&d)[6]) {
  const Vector sum1 = d[1] + d[2], gap1 = d[1] - d[2], sum2 = d[3] + d[4], gap2 = d[3] - d[4];
  return {d[0] + sum1 + sum2, gap1 + 2.0f * gap2, sum1 + 4.0f * sum2, gap1 + 8.0f * gap2 + d[5]};
}

// The gradient of the window runs the last two backwards.
JAXCL_INLINE Line<6> a(const Vector (&d)[4]) {
  const Vector even1 = d[0] + d[2], odd1 = d[1] + d[3];
  const Vector even2 = d[0] + 4.0f * d[2], odd2 = d[1] + 4.0f * d[3];
  return {d[0], even1 + odd1, even1 - odd1, even2 + 2.0f * odd2, even2 - 2.0f * odd2, d[3]};
}

JAXCL_INLINE Line<3> g_transposed(const Vector (&d)[6]) {
  const Vector near = (d[1] + d[2]) * (-1.0f / 6), far = d[3] + d[4];
  return {d[0] * 0.25f + near + far * (1.0f / 24),
          (d[2] - d[1]) * (1.0f / 6) + (d[3] - d[4]) * (1.0f / 12), near + far * (1.0f / 6) + d[5]};
}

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

inline Index tiles_of(const Images& y) {
  return y.count * ceil_div(y.height, 4) * ceil_div(y.width, 4);
}

inline Cursor tile_at(const Images& y, Index number) {
  return {ceil_div(y.height, 4), ceil_div(y.width, 4), number};
}

// The rows of `data`, shaped like `images`, that some of y's tiles lie in, and the row after them.
inline Prefetch rows_of(const float* data, const Images& images, const Images& y, Index first,
                        Index count) {
  const Cursor from = tile_at(y, first), to = tile_at(y, first + count - 1);
  return {data, images.near(from.image, 4 * from.row, 0),
          images.near(to.image, 4 * to.row + 4, images.width), kPlanes};
}

// Whether it applies, and saves more in products than its transforms cost.
inline bool suits(const Convolution& c) {
  const bool plain = c.down.stride * c.down.dilation * c.across.stride * c.across.dilation == 1;
  return plain && c.w.height == 3 && c.w.width == 3 && c.x.channels >= std::max<Index>(kLanes, 8) &&
         6 * tiles_of(c.y) < c.y.count * c.y.pixels();
}

// The vectors from one plane to the next. An odd number of cache lines spreads a tile's 36 numbers
// over the cache's sets.
constexpr Index plane_step(Index vectors) {
  constexpr Index line = kCacheLine / kLanes;
  return (ceil_div(vectors, line) | 1) * line;
}

// The pixels of a square, with zeros where it leaves the image.
template <int kSide>
class Square {
 public:
  explicit Square(const Images& images) : images_(images), zeros_(vectors(images.channels)) {
    std::fill_n(zeros_.floats(), images.channels, 0.0f);
  }

  JAXCL_INLINE void move_to(Index image, Index top, Index left) {
    const Index channels = images_.channels;
    const Index first = std::max<Index>(0, -left),
                end = std::min<Index>(kSide, images_.width - left);
    Index start = images_.offset(image, top, left);
    for (Index i = 0; i < kSide; ++i, start += images_.width * channels) {
      const bool has_row = 0 <= top + i && top + i < images_.height;
      const float** row = pixels_ + i * kSide;
      if (has_row && end - first == kSide) {
        JAXCL_UNROLL for (Index j = 0; j < kSide; ++j) row[j] = images_.data + start + j * channels;
      } else {
        JAXCL_UNROLL for (Index j = 0; j < kSide; ++j) row[j] = zeros_.floats();
        for (Index j = first; has_row && j < end; ++j)
          row[j] = images_.data + (start + j * channels);
      }
    }
  }
  JAXCL_INLINE Vector read(int place, Index channel) const {
    return load(pixels_[place] + channel);
  }

 private:
  const Images images_;
  const Scratch zeros_;
  const float* pixels_[kSide * kSide];
};

// planes[36, count, channels] = B' x B
__attribute__((noinline)) inline void transform_inputs(const Convolution& c, Index first,
                                                       Index count, Vector* planes, Index step) {
  const Index channels = c.x.channels;
  Square<6> square(c.x);
  Cursor tile = tile_at(c.y, first);
  for (Index t = 0; t < count; ++t, tile.advance()) {
    square.move_to(tile.image, 4 * tile.row - c.down.padding, 4 * tile.column - c.across.padding);
    for (Index j = 0; j < vectors(channels); ++j) {
      const Index channel = channel_of(j, channels);
      float* to = reinterpret_cast<float*>(planes) + t * channels + channel;
      transform<6, 6, b_transposed>([&](int place) { return square.read(place, channel); },
                                    [&](int, Vector v) { store(to, v), to += step * kLanes; });
    }
  }
}

// y = finish(A' planes A)
inline void transform_outputs(const Images y, const Slice slice, const Finish finish, Index first,
                              Index count, Panels planes, Index step) {
  Cursor tile = tile_at(y, first);
  for (Index t = 0; t < count; ++t, tile.advance()) {
    const Index corner = y.offset(tile.image, 4 * tile.row, 4 * tile.column);
    const Index rows = y.height - 4 * tile.row, columns = y.width - 4 * tile.column;
    for (Index j = 0; j < slice.vectors; ++j) {
      const Vector* from = &planes.at(t, j);
      const Finish::Writer writer = finish.writer(y.data, slice.channel(j));
      transform<6, 4, a_transposed>([&](int place) { return from[place * step]; },
                                    [&](int place, Vector v) {
                                      if (place / 4 < rows && place % 4 < columns) {
                                        writer.write(corner + y.offset(0, place / 4, place % 4), v);
                                      }
                                    });
    }
  }
}

// Few enough to stay in the cache, and enough to repay reading the window's planes.
inline Index tiles_a_block(const Window& w) { return w.inputs * w.outputs > 2000 ? 48 : 24; }

// Calls visit(input, j) for the j-th vectors of a panel, in the order in which they are stored.
template <class Visit>
JAXCL_INLINE void in_panel(Index panel, Index inputs, Index columns, const Visit& visit) {
  for (Index input = 0; input < inputs; ++input) {
    for (Index j = panel * kPanel; j < std::min(columns, (panel + 1) * kPanel); ++j)
      visit(input, j);
  }
}

inline void forward_slice(const Team& team, const Convolution& c, const Finish& finish,
                          const Slice slice) {
  const Window w = c.w;
  const Index columns = slice.vectors, window_step = plane_step(Panels::size(w.inputs, columns));
  const Scratch window(kPlanes * window_step);
  team.each(ceil_div(columns, kPanel), [&](Index panel) {
    in_panel(panel, w.inputs, columns, [&, w, window_step](Index input, Index j) {
      const float* from = w.data + w.offset(0, 0, input) + slice.channel(j);
      Vector* to = &Panels{window.vectors(), w.inputs}.at(input, j);
      transform<3, 6, g>([&](int tap) { return load(from + w.offset(0, tap, 0)); },
                         [&](int, Vector v) { *to = v, to += window_step; });
    });
  });

  const Index most = tiles_a_block(w);
  team.in_blocks(tiles_of(c.y), 8 * most, [&](Index start, Index tiles) {
    const Index block = round_up(ceil_div(tiles, ceil_div(tiles, most + 4)), 4);
    const Index rows = with_spare_rows(block);
    const Index step = plane_step(std::max(vectors(rows * w.inputs), Panels::size(rows, columns)));
    // Each product overwrites the inputs of the one before, which are still in the cache.
    const Scratch planes((kPlanes + 1) * step);
    for (Index first = start; first < start + tiles; first += block) {
      const Index count = std::min(block, start + tiles - first);
      Prefetch ahead[] = {rows_of(c.x.data, c.x, c.y, first + count, count),
                          rows_of(c.y.data, c.y, c.y, first, count),
                          rows_of(finish.shortcut, c.y, c.y, first, count)};
      transform_inputs(c, first, count, planes.vectors() + step, step);
      for (Index p = 0; p < kPlanes; ++p) {
        for (Prefetch& each : ahead) each.share();
        multiply({planes.floats() + (p + 1) * step * kLanes, w.inputs, 1},
                 {window.vectors() + p * window_step, w.inputs},
                 {planes.vectors() + p * step, rows}, count, w.inputs, columns);
      }
      transform_outputs(c.y, slice, finish, first, count, {planes.vectors(), rows}, step);
    }
  });
}

inline void forward(const Team& team, const Convolution& c, const Finish& finish) {
  const Slices slices(c.w.outputs, kPlanes * c.w.inputs);
  for (Index i = 0; i < slices.count(); ++i) forward_slice(team, c, finish, slices.at(i));
}

// planes = A y A'
inline void transform_gradients(const Images& y, const Slice slice, Index first, Index count,
                                Panels planes, Index step) {
  Square<4> square(y);
  Cursor tile = tile_at(y, first);
  for (Index t = 0; t < count; ++t, tile.advance()) {
    square.move_to(tile.image, 4 * tile.row, 4 * tile.column);
    for (Index j = 0; j < slice.vectors; ++j) {
      const Index channel = slice.channel(j);
      Vector* to = &planes.at(t, j);
      transform<4, 6, a>([&](int place) { return square.read(place, channel); },
                         [&](int, Vector v) { *to = v, to += step; });
    }
  }
}

// part = G' [the sum over some tiles of (B' x B) * (A y A')] G
inline void gradient_slice(const Convolution& c, const Slice slice, Index first, Index tiles,
                           Index block, float* part) {
  const Window w = c.w;
  const Index columns = slice.vectors, rows = with_spare_rows(w.inputs);
  const Index x_step = plane_step(vectors(with_spare_rows(block * w.inputs)));
  const Index y_step = plane_step(Panels::size(block, columns));
  const Index sum_step = plane_step(Panels::size(rows, columns));
  const Scratch x(kPlanes * x_step), y(kPlanes * y_step), sums(kPlanes * sum_step);
  for (Index done = 0; done < tiles; done += block) {
    const Index count = std::min(block, tiles - done);
    transform_inputs(c, first + done, count, x.vectors(), x_step);
    transform_gradients(c.y, slice, first + done, count, {y.vectors(), count}, y_step);
    Prefetch ahead[] = {rows_of(c.x.data, c.x, c.y, first + done + count, count),
                        rows_of(c.y.data, c.y, c.y, first + done + count, count)};
    for (Index p = 0; p < kPlanes; ++p) {
      for (Prefetch& each : ahead) each.share();
      multiply({x.floats() + p * x_step * kLanes, 1, w.inputs}, {y.vectors() + p * y_step, count},
               {sums.vectors() + p * sum_step, rows}, w.inputs, count, columns, done > 0);
    }
  }
  for (Index panel = 0; panel < ceil_div(columns, kPanel); ++panel) {
    in_panel(panel, w.inputs, columns, [&](Index input, Index j) {
      const Vector* from = &Panels{sums.vectors(), rows}.at(input, j);
      float* to = part + w.offset(0, 0, input) + slice.channel(j);
      transform<6, 3, g_transposed>([&](int place) { return from[place * sum_step]; },
                                    [&](int tap, Vector v) { store(to + w.offset(0, tap, 0), v); });
    });
  }
}

inline void window_gradient(const Team& team, const Convolution& c) {
  const Slices slices(c.w.outputs, kPlanes * c.w.inputs);
  const Index block = tiles_a_block(c.w) * 4 / 3;
  team.sum(tiles_of(c.y), 2 * block, slices.count(), c.w.data, c.w.size(),
           [&](Index first, Index tiles, Index slice, float* part) {
             gradient_slice(c, slices.at(slice), first, tiles, block, part);
           });
}

}  // namespace jaxcl::winograd
