// Vectors of channels, and the images that they are read from.
#pragma once

#include <algorithm>
#include <cstdint>

namespace jaxcl {

using Index = std::int64_t;

#if defined(JAXCL_LANES)
constexpr Index kLanes = JAXCL_LANES;
#elif defined(__AVX512F__)
constexpr Index kLanes = 16;
#elif defined(__AVX__)
constexpr Index kLanes = 8;
#else
constexpr Index kLanes = 4;  // NEON, or SSE.
#endif

constexpr Index kCacheLine = 16;  // Floats.

// The compiler turns arithmetic on these into the machine's own instructions.
typedef float Vector __attribute__((vector_size(kLanes * sizeof(float)), may_alias));
typedef float Unaligned __attribute__((vector_size(sizeof(Vector)), may_alias, aligned(4)));

// For what must stay in registers.
#define JAXCL_INLINE inline __attribute__((always_inline))
#define JAXCL_UNROLL _Pragma("GCC unroll 16")

JAXCL_INLINE Vector load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
JAXCL_INLINE void store(float* to, Vector value) { *reinterpret_cast<Unaligned*>(to) = value; }

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
constexpr Index vectors(Index channels) { return ceil_div(channels, kLanes); }

// The first channel of a pixel's j-th vector. The last vector overlaps the one before it, so that
// nothing needs a mask. So a pixel must have kLanes channels or more, and no kernel works in place.
constexpr Index channel_of(Index j, Index channels) {
  return std::min(j * kLanes, channels - kLanes);
}

// Uninitialised memory for the length of a scope.
class Scratch {
 public:
  explicit Scratch(Index vectors) : data_(new Slot[vectors]) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { delete[] data_; }
  Vector* vectors() const { return reinterpret_cast<Vector*>(data_); }
  float* floats() const { return reinterpret_cast<float*>(data_); }

 private:
  struct alignas(sizeof(Vector)) Slot {
    Vector value;
  };
  Slot* data_;
};

// Brings a stretch of memory into the cache, a share at a time. A kernel alternates between moving
// numbers and multiplying them, and would otherwise leave the memory idle while it multiplies.
class Prefetch {
 public:
  Prefetch(const float* data, Index first, Index end, Index shares)
      : data_(data),
        next_(first),
        end_(data ? end : first),
        share_(ceil_div(end - first, shares)) {}

  JAXCL_INLINE void share() {
    for (const Index stop = std::min(next_ + share_, end_); next_ < stop; next_ += kCacheLine) {
      __builtin_prefetch(data_ + next_, 0, 2);
    }
  }

 private:
  const float* data_;
  Index next_, end_, share_;
};

// [count, height, width, channels]
struct Images {
  float* data;
  Index count, height, width, channels;

  Index pixels() const { return height * width; }
  bool has(Index row, Index column) const {
    return 0 <= row && row < height && 0 <= column && column < width;
  }
  Index offset(Index image, Index row, Index column) const {
    return ((image * height + row) * width + column) * channels;
  }
  // The offset of the nearest pixel that exists.
  Index near(Index image, Index row, Index column) const {
    if (image >= count) return offset(count, 0, 0);
    return offset(image, std::clamp<Index>(row, 0, height - 1),
                  std::clamp<Index>(column, 0, width));
  }
  float* at(Index image, Index row, Index column) const {
    return data + offset(image, row, column);
  }
};

// A place in one grid for each image, which moves on in reading order.
struct Cursor {
  Index rows, columns, image, row, column;

  Cursor(Index rows, Index columns, Index number)
      : rows(rows),
        columns(columns),
        image(number / (rows * columns)),
        row(number / columns % rows),
        column(number % columns) {}

  void advance() {
    if (++column < columns) return;
    column = 0;
    if (++row < rows) return;
    row = 0;
    ++image;
  }
};

// The last step of a layer: min(relu(value * scale + bias + shortcut), cap). Each is optional.
struct Finish {
  const float *scale, *bias;  // [channels]
  const float* shortcut;      // Shaped like the result.
  const float* cap;           // [channels]
  bool relu;

  // The same for one vector of channels.
  struct Writer {
    Vector scale, bias, floor, cap;
    const float* shortcut;
    float* result;

    JAXCL_INLINE void write(Index offset, Vector value) const {
      value = value * scale + bias;
      if (shortcut) value += load(shortcut + offset);
      value = floor > value ? floor : value;  // NaN stays NaN.
      store(result + offset, cap < value ? cap : value);
    }
  };

  JAXCL_INLINE Writer writer(float* result, Index channel) const {
    return {scale ? load(scale + channel) : Vector{} + 1.0f,
            bias ? load(bias + channel) : Vector{},
            Vector{} + (relu ? 0.0f : -__builtin_inff()),
            cap ? load(cap + channel) : Vector{} + __builtin_inff(),
            shortcut ? shortcut + channel : nullptr,
            result + channel};
  }
};

}  // namespace jaxcl
