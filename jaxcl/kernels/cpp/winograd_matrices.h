// The matrices that give four outputs of a window of three taps from few products, along one axis.
//
// B', G and A' evaluate polynomials at a few points, and interpolate them (Lavin and Gray, 2016).
// The gradient of the window runs the last two backwards, as `a` and `g_transposed`.
#pragma once

#include "vectors.h"

namespace jaxcl::winograd {

template <int kSize>
struct Line {
  Vector at[kSize];
};

// F(4, 3), at 0, 1, -1, 2, -2 and infinity: 6 products in place of 12.
struct StrideOne {
  static constexpr int kStride = 1, kSide = 6;

  static JAXCL_INLINE Line<6> b_transposed(const Vector (&d)[6]) {
    const Vector even = d[4] - 4.0f * d[2], odd = d[3] - 4.0f * d[1];
    const Vector near = d[4] - d[2], far = d[3] - d[1];
    return {4.0f * (d[0] - d[2]) + near, even + odd,        even - odd,
            near + 2.0f * far,           near - 2.0f * far, d[5] - d[3] - 4.0f * far};
  }

  static JAXCL_INLINE Line<6> g(const Vector (&d)[3]) {
    const Vector near = (d[0] + d[2]) * (-1.0f / 6), far = d[0] * (1.0f / 24) + d[2] * (1.0f / 6);
    return {d[0] * 0.25f,
            near - d[1] * (1.0f / 6),
            near + d[1] * (1.0f / 6),
            far + d[1] * (1.0f / 12),
            far - d[1] * (1.0f / 12),
            d[2]};
  }

  static JAXCL_INLINE Line<4> a_transposed(const Vector (&d)[6]) {
    const Vector sum1 = d[1] + d[2], gap1 = d[1] - d[2], sum2 = d[3] + d[4], gap2 = d[3] - d[4];
    return {d[0] + sum1 + sum2, gap1 + 2.0f * gap2, sum1 + 4.0f * sum2, gap1 + 8.0f * gap2 + d[5]};
  }

  static JAXCL_INLINE Line<6> a(const Vector (&d)[4]) {
    const Vector even1 = d[0] + d[2], odd1 = d[1] + d[3];
    const Vector even2 = d[0] + 4.0f * d[2], odd2 = d[1] + 4.0f * d[3];
    return {d[0], even1 + odd1, even1 - odd1, even2 + 2.0f * odd2, even2 - 2.0f * odd2, d[3]};
  }

  static JAXCL_INLINE Line<3> g_transposed(const Vector (&d)[6]) {
    const Vector near = (d[1] + d[2]) * (-1.0f / 6), far = d[3] + d[4];
    return {d[0] * 0.25f + near + far * (1.0f / 24),
            (d[2] - d[1]) * (1.0f / 6) + (d[3] - d[4]) * (1.0f / 12),
            near + far * (1.0f / 6) + d[5]};
  }
};

// The outer taps meet the even inputs, by F(4, 2) at 0, 1, -1, 2 and infinity. The middle tap meets
// the odd ones as they are. That is 5 + 4 products in place of 12.
struct StrideTwo {
  static constexpr int kStride = 2, kSide = 9;

  static JAXCL_INLINE Line<9> b_transposed(const Vector (&d)[9]) {
    const Vector far = d[6] - d[2], near = d[6] - d[4];
    return {2.0f * (d[0] - d[4]) + far,
            near - 2.0f * d[2],
            near + 2.0f * (d[2] - d[4]),
            far,
            d[8] - d[4] - 2.0f * far,
            d[1],
            d[3],
            d[5],
            d[7]};
  }

  static JAXCL_INLINE Line<9> g(const Vector (&d)[3]) {
    return {d[0] * 0.5f,
            (d[0] + d[2]) * -0.5f,
            (d[2] - d[0]) * (1.0f / 6),
            (d[0] + 2.0f * d[2]) * (1.0f / 6),
            d[2],
            d[1],
            d[1],
            d[1],
            d[1]};
  }

  static JAXCL_INLINE Line<4> a_transposed(const Vector (&d)[9]) {
    const Vector sum = d[1] + d[2], gap = d[1] - d[2];
    return {d[0] + sum + d[3] + d[5], gap + 2.0f * d[3] + d[6], sum + 4.0f * d[3] + d[7],
            gap + 8.0f * d[3] + d[4] + d[8]};
  }

  static JAXCL_INLINE Line<9> a(const Vector (&d)[4]) {
    const Vector even = d[0] + d[2], odd = d[1] + d[3];
    return {d[0], even + odd, even - odd, d[0] + 2.0f * d[1] + 4.0f * d[2] + 8.0f * d[3],
            d[3], d[0],       d[1],       d[2],
            d[3]};
  }

  static JAXCL_INLINE Line<3> g_transposed(const Vector (&d)[9]) {
    return {(d[0] - d[1]) * 0.5f + (d[3] - d[2]) * (1.0f / 6), d[5] + d[6] + d[7] + d[8],
            d[4] - d[1] * 0.5f + (d[2] + 2.0f * d[3]) * (1.0f / 6)};
  }
};

}  // namespace jaxcl::winograd
