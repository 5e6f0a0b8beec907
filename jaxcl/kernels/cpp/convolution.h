// What describes a convolution, whichever way it is computed.
#pragma once

#include "product.h"
#include "vectors.h"

namespace jaxcl {

// [height, width, inputs, outputs]
struct Window {
  float* data;
  Index height, width, inputs, outputs;

  Index size() const { return height * width * inputs * outputs; }
  Index offset(Index row, Index column, Index input) const {
    return ((row * width + column) * inputs + input) * outputs;
  }
};

// Some of the vectors of a layer's output channels.
struct Slice {
  Index first, vectors, channels;

  Index channel(Index j) const { return channel_of(first + j, channels); }
  Index panels() const { return ceil_div(vectors, kPanel); }
  Slice panel(Index i) const {
    return {first + i * kPanel, std::min(kPanel, vectors - i * kPanel), channels};
  }
};

// A wide layer is computed in slices, each with a matrix of `depth` rows that fits the cache.
class Slices {
 public:
  Slices(Index channels, Index depth, Index floats = 1 << 20) : channels_(channels) {
    const Index count = ceil_div(depth * channels, floats);
    width_ = round_up(ceil_div(vectors(channels), count), kPanel);
  }
  Index count() const { return ceil_div(vectors(channels_), width_); }
  Slice at(Index i) const {
    return {i * width_, std::min(width_, vectors(channels_) - i * width_), channels_};
  }

 private:
  Index channels_, width_;
};

// Along one axis, output o reads position o * stride - padding + tap. Input i lies at position
// i * dilation, and all other positions hold zeros.
struct Axis {
  Index stride, padding, dilation;
};

// The gradient of a strided layer's input is a convolution of a dilated image. Outputs `dilation`
// apart meet its inputs with the same taps. Each such phase is a plain convolution with a smaller
// window, which multiplies no zeros. An image that is not dilated has one phase.
struct Phase {
  Index first_tap, taps;  // The taps are `dilation` apart.
  Index start, stride;    // The phase's output m reads the inputs from start + m * stride.

  JAXCL_INLINE static Phase of(Axis axis, Index window, Index first_output) {
    const Index position = first_output * axis.stride - axis.padding, d = axis.dilation;
    if (d == 1) return {0, window, position, axis.stride};  // Divisions are slow.
    const Index first_tap = (d - position % d) % d;
    return {first_tap, std::max<Index>(0, ceil_div(window - first_tap, d)),
            (position + first_tap) / d, axis.stride};
  }
};

// y = x * w. For the gradient of w, y holds the gradient of the result, and w is written.
struct Convolution {
  Images x;
  Window w;
  Images y;
  Axis down, across;

  bool is_three_by_three(Index stride) const {
    const auto fits = [=](Axis axis) { return axis.stride == stride && axis.dilation == 1; };
    return fits(down) && fits(across) && w.height == 3 && w.width == 3;
  }
};

}  // namespace jaxcl
