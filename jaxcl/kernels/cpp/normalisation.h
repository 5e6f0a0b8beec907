// Batch normalisation in training, with its shortcut and ReLU, in few passes over the images.
#pragma once

#include "team.h"
#include "vectors.h"

namespace jaxcl::normalisation {

// Calls visit(image, j, channel, first, end) for the j-th vectors of a few pixels, which lie at
// offsets from `first` to `end`. So few that their other vectors then find them in the cache.
template <class Visit>
void in_stripes(const Team& team, const Images& x, const Visit& shared) {
  const Index size = x.pixels() * x.channels, channels = x.channels;
  const Index stripe = std::max<Index>(8, 160 / channels) * channels;
  const Index images = std::max<Index>(1, (1 << 15) / size);
  team.each(ceil_div(x.count, images), [&](Index task) {
    const Visit visit = shared;  // A copy, which no store can change, stays in registers.
    for (Index image = task * images; image < std::min(x.count, (task + 1) * images); ++image) {
      for (Index first = image * size, end = first + size; first < end; first += stripe) {
        for (Index j = 0; j < vectors(channels); ++j) {
          visit(image, j, channel_of(j, channels), first, std::min(first + stripe, end));
        }
      }
    }
  });
}

// Two sums for each channel of each image.
class Sums {
 public:
  explicit Sums(const Images& x) : columns_(vectors(x.channels)), sums_(2 * x.count * columns_) {
    std::fill_n(sums_.floats(), 2 * x.count * columns_ * kLanes, 0.0f);
  }
  Vector& at(Index image, Index j, int which) const {
    return sums_.vectors()[2 * (image * columns_ + j) + which];
  }

 private:
  const Index columns_;
  const Scratch sums_;
};

// The pixels of the valid images, and at least 1.
inline float valid_pixels(const Images& x, const bool* valid) {
  return std::max<Index>(1, std::count(valid, valid + x.count, true) * x.pixels());
}

// The mean and variance of each channel over the valid images, in one pass.
inline void moments(const Team& team, const Images x, const bool* valid, float* mean,
                    float* variance) {
  // An image's sums are taken about one of its pixels, so that a large mean costs no digits.
  const auto origin = [x](Index image, Index channel) {
    return load(x.at(image, x.height / 2, x.width / 2) + channel);
  };
  const Sums sums(x);
  in_stripes(team, x, [&, x](Index image, Index j, Index channel, Index first, Index end) {
    if (!valid[image]) return;
    const Vector centre = origin(image, channel);
    Vector sum = {}, squares = {};
    for (Index at = first + channel; at < end; at += x.channels) {
      const Vector d = load(x.data + at) - centre;
      sum += d, squares += d * d;
    }
    sums.at(image, j, 0) += sum, sums.at(image, j, 1) += squares;
  });

  // Images are merged one by one, as in Welford's method.
  const float pixels = x.pixels();
  for (Index j = 0; j < vectors(x.channels); ++j) {
    const Index channel = channel_of(j, x.channels);
    Vector average = {}, squares = {};
    for (Index image = 0, merged = 0; image < x.count; ++image) {
      if (!valid[image]) continue;
      const Vector shift = sums.at(image, j, 0) / pixels, own = origin(image, channel) + shift;
      const Vector gap = own - average;
      average += gap / static_cast<float>(++merged);
      squares += sums.at(image, j, 1) + pixels * (gap * (own - average) - shift * shift);
    }
    store(mean + channel, average);
    store(variance + channel, (squares < 0.0f ? Vector{} : squares) / valid_pixels(x, valid));
  }
}

// y = finish(x - mean), where the scale is already divided by the deviation.
inline void forward(const Team& team, const Images x, const float* mean, const Finish& finish,
                    float* y) {
  in_stripes(team, x, [&, x](Index, Index, Index channel, Index first, Index end) {
    const Finish::Writer writer = finish.writer(y, channel);
    const Vector centre = load(mean + channel);
    for (Index at = first; at < end; at += x.channels) {
      writer.write(at, load(x.data + at + channel) - centre);
    }
  });
}

struct Backward {
  // What the forward pass was given.
  Images x;
  const bool* valid;
  const float *mean, *inverse_deviation, *scale, *bias;
  // Gradients, of which only `of_y` is read.
  const float* of_y;
  float *of_x, *of_scale, *of_bias;
  bool relu;
  // Both are null unless there was a shortcut. Without one, x tells where the ReLU cut.
  const float* y;
  float* of_shortcut;

  // The same for one vector of channels.
  struct Channels {
    Vector mean, inverse_deviation, scale, bias;
  };
  JAXCL_INLINE Channels from(Index channel) const {
    const Vector inverse = load(inverse_deviation + channel);
    return {load(mean + channel), inverse, load(scale + channel) * inverse, load(bias + channel)};
  }
  JAXCL_INLINE Vector before_relu(const Channels& own, Vector centred, Index at) const {
    if (!relu) return load(of_y + at);
    const Vector result = y ? load(y + at) : centred * own.scale + own.bias;
    return result > 0.0f ? load(of_y + at) : Vector{};
  }
};

// It counts the part that x has in the mean and the deviation.
inline void backward(const Team& team, const Backward b) {
  const Images x = b.x;
  const Sums sums(x);
  in_stripes(team, x, [&sums, b](Index image, Index j, Index channel, Index first, Index end) {
    const Backward::Channels own = b.from(channel);
    Vector sum = {}, product = {};
    for (Index at = first + channel; at < end; at += b.x.channels) {
      const Vector centred = load(b.x.data + at) - own.mean, g = b.before_relu(own, centred, at);
      sum += g, product += g * centred;
      if (b.of_shortcut) store(b.of_shortcut + at, g);
    }
    sums.at(image, j, 0) += sum, sums.at(image, j, 1) += product;
  });
  for (Index j = 0; j < vectors(x.channels); ++j) {
    const Index channel = channel_of(j, x.channels);
    Vector sum = {}, product = {};
    for (Index image = 0; image < x.count; ++image) {
      sum += sums.at(image, j, 0), product += sums.at(image, j, 1);
    }
    store(b.of_bias + channel, sum);
    store(b.of_scale + channel, product * load(b.inverse_deviation + channel));
  }

  const float share = 1 / valid_pixels(x, b.valid);
  in_stripes(team, x, [b, share](Index image, Index, Index channel, Index first, Index end) {
    const Backward::Channels own = b.from(channel);
    const float weight = b.valid[image] ? share : 0.0f;
    const Vector through_mean = weight * load(b.of_bias + channel);
    const Vector through_deviation = weight * load(b.of_scale + channel) * own.inverse_deviation;
    for (Index at = first + channel; at < end; at += b.x.channels) {
      const Vector centred = load(b.x.data + at) - own.mean;
      const Vector g = b.of_shortcut ? load(b.of_shortcut + at) : b.before_relu(own, centred, at);
      store(b.of_x + at, own.scale * (g - through_mean - centred * through_deviation));
    }
  });
}

}  // namespace jaxcl::normalisation
