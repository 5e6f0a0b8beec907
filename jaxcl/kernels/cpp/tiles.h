// Tiles of 4 x 4 outputs, and the squares of inputs that they read.
#pragma once

#include "vectors.h"

namespace jaxcl {

inline Index tiles_of(const Images& y) {
  return y.count * ceil_div(y.height, 4) * ceil_div(y.width, 4);
}

inline Cursor tile_at(const Images& y, Index number) {
  return {ceil_div(y.height, 4), ceil_div(y.width, 4), number};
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

}  // namespace jaxcl
