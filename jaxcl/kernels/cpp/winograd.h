// 3 x 3 windows with few products: a quarter at stride 1, and 9 of 16 at stride 2.
//
// A tile of 4 x 4 outputs is A' [(G w G') * (B' x B)] A, where x is the square of inputs that it
// reads, and * multiplies number by number. Summed over channels, * becomes a matrix product for
// each place in that square, a "plane". The smaller factor of those products is transformed whole,
// and each block of the other goes through all three stages while it is in the cache.
#pragma once

#include "convolution.h"
#include "product.h"
#include "team.h"
#include "winograd_transforms.h"

namespace jaxcl::winograd {

// The rows of `data`, shaped like `images`, that some of y's tiles lie in, and the row after them.
template <class M>
Prefetch rows_of(const float* data, const Images& images, Index stride, const Images& y,
                 Index first, Index count) {
  const Cursor from = tile_at(y, first), to = tile_at(y, first + count - 1);
  return {data, images.near(from.image, 4 * stride * from.row, 0),
          images.near(to.image, 4 * stride * (to.row + 1), images.width), kPlanes<M>};
}

// Whether it applies, and saves more in products than its transforms cost.
template <class M>
bool suits(const Convolution& c) {
  return c.is_three_by_three(M::kStride) && c.x.channels >= std::max<Index>(kLanes, 8) &&
         (kPlanes<M> + 18) * tiles_of(c.y) < 9 * c.y.count * c.y.pixels();
}

// Tiles: few enough to stay in the cache, and enough to repay reading the window's planes.
constexpr Index kBlock = 48;

// Then the inputs' planes are the smaller factor, and the window is taken a panel at a time.
inline bool has_few_tiles(const Convolution& c) { return tiles_of(c.y) < c.y.channels; }

constexpr Index kInputsAtOnce = 256;

template <class M>
class InputPlanes {
 public:
  InputPlanes(const Team& team, const Convolution& c)
      : step_(plane_step(vectors(with_spare_rows(tiles_of(c.y)) * row_step(c.x.channels)))),
        planes_(kPlanes<M> * step_) {
    team.in_blocks(tiles_of(c.y), 32, [&](Index first, Index count) {
      transform_inputs<M>(c, first, count, planes_.floats() + first * row_step(c.x.channels),
                          step_);
    });
  }
  const float* at(Index plane, Index input) const {
    return planes_.floats() + plane * step_ * kLanes + input;
  }

 private:
  const Index step_;
  const Scratch planes_;
};

template <class M>
void forward_by_panels(const Team& team, const Convolution& c, const Finish& finish) {
  const InputPlanes<M> x(team, c);
  const Index tiles = tiles_of(c.y), rows = with_spare_rows(tiles), inputs = c.w.inputs;
  const Index window_step = plane_step(kInputsAtOnce * kPanel), step = plane_step(rows * kPanel);
  const Slice all{0, vectors(c.y.channels), c.y.channels};
  team.each(all.panels(), [&](Index i) {
    const Slice panel = all.panel(i);
    const Scratch window(kPlanes<M> * window_step), sums(kPlanes<M> * step);
    for (Index first = 0; first < inputs; first += kInputsAtOnce) {
      const Index count = std::min(kInputsAtOnce, inputs - first);
      transform_window<M>(c.w, panel, first, count, window.vectors(), window_step);
      for (Index p = 0; p < kPlanes<M>; ++p) {
        multiply({x.at(p, first), row_step(inputs), 1}, {window.vectors() + p * window_step, count},
                 {sums.vectors() + p * step, rows}, tiles, count, panel.vectors, first > 0);
      }
    }
    transform_outputs<M>(c.y, panel, finish, 0, tiles, {sums.vectors(), rows}, step);
  });
}

template <class M>
void forward_slice(const Team& team, const Convolution& c, const Finish& finish,
                   const Slice slice) {
  const Window w = c.w;
  const Index columns = slice.vectors, window_step = plane_step(Panels::size(w.inputs, columns));
  const Scratch window(kPlanes<M> * window_step);
  team.each(slice.panels(), [&](Index i) {
    Vector* panel = window.vectors() + i * kPanel * w.inputs;
    transform_window<M>(w, slice.panel(i), 0, w.inputs, panel, window_step);
  });

  team.in_blocks(tiles_of(c.y), 8 * kBlock, [&](Index start, Index tiles) {
    const Index block = round_up(ceil_div(tiles, ceil_div(tiles, kBlock + 4)), 4);
    const Index rows = with_spare_rows(block);
    const Index step =
        plane_step(std::max(vectors(rows * row_step(w.inputs)), Panels::size(rows, columns)));
    // Each product overwrites the inputs of the one before, which are still in the cache.
    const Scratch planes((kPlanes<M> + 1) * step);
    for (Index first = start; first < start + tiles; first += block) {
      const Index count = std::min(block, start + tiles - first);
      Prefetch ahead[] = {rows_of<M>(c.x.data, c.x, M::kStride, c.y, first + count, count),
                          rows_of<M>(c.y.data, c.y, 1, c.y, first, count),
                          rows_of<M>(finish.shortcut, c.y, 1, c.y, first, count)};
      transform_inputs<M>(c, first, count, planes.floats() + step * kLanes, step);
      for (Index p = 0; p < kPlanes<M>; ++p) {
        for (Prefetch& each : ahead) each.share();
        multiply({planes.floats() + (p + 1) * step * kLanes, row_step(w.inputs), 1},
                 {window.vectors() + p * window_step, w.inputs},
                 {planes.vectors() + p * step, rows}, count, w.inputs, columns);
      }
      transform_outputs<M>(c.y, slice, finish, first, count, {planes.vectors(), rows}, step);
    }
  });
}

template <class M>
void forward(const Team& team, const Convolution& c, const Finish& finish) {
  if (has_few_tiles(c)) return forward_by_panels<M>(team, c, finish);
  const Slices slices(c.w.outputs, kPlanes<M> * c.w.inputs);
  for (Index i = 0; i < slices.count(); ++i) forward_slice<M>(team, c, finish, slices.at(i));
}

template <class M>
void gradient_by_panels(const Team& team, const Convolution& c) {
  const InputPlanes<M> x(team, c);
  const Index tiles = tiles_of(c.y), rows = with_spare_rows(kInputsAtOnce), inputs = c.w.inputs;
  const Index y_step = plane_step(tiles * kPanel), step = plane_step(rows * kPanel);
  const Slice all{0, vectors(c.y.channels), c.y.channels};
  team.each(all.panels(), [&](Index i) {
    const Slice panel = all.panel(i);
    const Scratch y(kPlanes<M> * y_step), sums(kPlanes<M> * step);
    transform_gradients<M>(c.y, panel, 0, tiles, {y.vectors(), tiles}, y_step);
    for (Index first = 0; first < inputs; first += kInputsAtOnce) {
      const Index count = std::min(kInputsAtOnce, inputs - first);
      for (Index p = 0; p < kPlanes<M>; ++p) {
        multiply({x.at(p, first), 1, row_step(inputs)}, {y.vectors() + p * y_step, tiles},
                 {sums.vectors() + p * step, rows}, count, tiles, panel.vectors);
      }
      transform_sums<M>(c.w, panel, first, count, sums.vectors(), step);
    }
  });
}

// part = G' [the sum over some tiles of (B' x B) * (A y A')] G
template <class M>
void gradient_slice(const Convolution& c, const Slice slice, Index first, Index tiles, Index block,
                    float* part) {
  const Window w = c.w;
  const Index columns = slice.vectors, rows = with_spare_rows(w.inputs);
  const Index x_step = plane_step(vectors(with_spare_rows(block * row_step(w.inputs))));
  const Index y_step = plane_step(Panels::size(block, columns));
  const Index sum_step = plane_step(Panels::size(rows, columns));
  const Scratch x(kPlanes<M> * x_step), y(kPlanes<M> * y_step), sums(kPlanes<M> * sum_step);
  for (Index done = 0; done < tiles; done += block) {
    const Index count = std::min(block, tiles - done);
    transform_inputs<M>(c, first + done, count, x.floats(), x_step);
    transform_gradients<M>(c.y, slice, first + done, count, {y.vectors(), count}, y_step);
    Prefetch ahead[] = {rows_of<M>(c.x.data, c.x, M::kStride, c.y, first + done + count, count),
                        rows_of<M>(c.y.data, c.y, 1, c.y, first + done + count, count)};
    for (Index p = 0; p < kPlanes<M>; ++p) {
      for (Prefetch& each : ahead) each.share();
      multiply({x.floats() + p * x_step * kLanes, 1, row_step(w.inputs)},
               {y.vectors() + p * y_step, count}, {sums.vectors() + p * sum_step, rows}, w.inputs,
               count, columns, done > 0);
    }
  }
  for (Index i = 0; i < slice.panels(); ++i) {
    transform_sums<M>({part, 3, 3, w.inputs, w.outputs}, slice.panel(i), 0, w.inputs,
                      sums.vectors() + i * kPanel * rows, sum_step);
  }
}

template <class M>
void window_gradient(const Team& team, const Convolution& c) {
  if (has_few_tiles(c)) return gradient_by_panels<M>(team, c);
  const Slices slices(c.w.outputs, kPlanes<M> * c.w.inputs);
  const Index block = kBlock * 4 / 3;
  const Index least = std::clamp(tiles_of(c.y) / 4, block / 2, 4 * block);
  team.sum(tiles_of(c.y), least, slices.count(), c.w.data, c.w.size(),
           [&](Index first, Index tiles, Index slice, float* part) {
             gradient_slice<M>(c, slices.at(slice), first, tiles, block, part);
           });
}

}  // namespace jaxcl::winograd
