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
};

// A wide layer is computed in slices, each with a matrix of `depth` rows that fits the cache.
class Slices {
 public:
  Slices(Index channels, Index depth) : channels_(channels) {
    const Index count = ceil_div(depth * channels, 1 << 20);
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

// y = x * w. For the gradient of w, y holds the gradient of the result, and w is written.
struct Convolution {
  Images x;
  Window w;
  Images y;
  Axis down, across;
};

}  // namespace jaxcl
