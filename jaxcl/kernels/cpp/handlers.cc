// What the library exports. `kernels/*.py` has the other side of each handler.
#include "call.h"
#include "convolution.h"
#include "depthwise.h"
#include "normalisation.h"
#include "patches.h"
#include "sparse.h"
#include "winograd.h"

namespace jaxcl {
namespace {

using winograd::StrideOne, winograd::StrideTwo;

Images wide_enough(const Images& images) {
  require(images.channels >= kLanes, "jaxcl's kernel was built for more channels");
  return images;
}

Axis take_axis(Settings& settings) {
  const Axis axis{settings.next(), settings.next(), settings.next()};
  require(axis.stride >= 1 && axis.dilation >= 1 && (axis.stride == 1 || axis.dilation == 1),
          "jaxcl's kernel takes a stride or a dilation along each axis, and not both");
  return axis;
}

// y may have any height and width: the padding after the image is whatever they need.
Convolution checked(const Images& x, const Images& w, const Images& y, Settings& settings) {
  const Window window{w.data, w.count, w.height, w.width, w.channels};
  const bool by_channel = window.inputs == 1 && x.channels == y.channels &&
                          window.height * window.width <= depthwise::kMostTaps;
  require(x.count == y.count && (x.channels == window.inputs || by_channel) &&
              y.channels == window.outputs,
          "jaxcl's kernel was given images and a window that do not match");
  return {x, window, wide_enough(y), take_axis(settings), take_axis(settings)};
}

Finish take_finish(Call& call, const Images& y) {
  return {call.settings.next() ? call.arguments.per_channel(y) : nullptr,
          call.settings.next() ? call.arguments.per_channel(y) : nullptr,
          call.settings.next() ? call.arguments.like(y) : nullptr,
          call.settings.next() ? call.arguments.per_channel(y) : nullptr,
          call.settings.next() != 0};
}

void convolve(Call& call) {
  const Images x = call.arguments.images(), w = call.arguments.images();
  const Convolution c = checked(x, w, call.results.images(), call.settings);
  const Finish finish = take_finish(call, c.y);
  if (depthwise::suits(c)) return depthwise::forward(call.team(), c, finish);
  if (winograd::suits<StrideOne>(c)) return winograd::forward<StrideOne>(call.team(), c, finish);
  if (winograd::suits<StrideTwo>(c)) return winograd::forward<StrideTwo>(call.team(), c, finish);
  patches::forward(call.team(), c, finish);
}

void window_gradient(Call& call) {
  const Images x = call.arguments.images(), y = call.arguments.images();
  const Convolution c = checked(x, call.results.images(), y, call.settings);
  require(c.down.dilation * c.across.dilation == 1, "jaxcl's kernel takes no dilated image here");
  if (depthwise::suits(c)) return depthwise::window_gradient(call.team(), c);
  if (winograd::suits<StrideOne>(c)) return winograd::window_gradient<StrideOne>(call.team(), c);
  if (winograd::suits<StrideTwo>(c)) return winograd::window_gradient<StrideTwo>(call.team(), c);
  patches::window_gradient(call.team(), c);
}

// The rows are images of one pixel, and the weights a window of one tap.
void sparse_product(Call& call) {
  const Images x = wide_enough(call.arguments.images()), w = call.arguments.images();
  const Images y = wide_enough(call.results.images());
  require(x.pixels() == 1 && y.pixels() == 1 && w.count * w.height == 1 && x.count == y.count &&
              x.channels == w.width && y.channels == w.channels,
          "jaxcl's kernel was given rows and weights that do not match");
  sparse::multiply(call.team(), x.data, w.data, y.data, x.count, x.channels, y.channels);
}

void moments(Call& call) {
  const Images x = wide_enough(call.arguments.images());
  const bool* valid = call.arguments.per_image(x);
  float* mean = call.results.per_channel(x);
  float* variance = call.results.per_channel(x);
  normalisation::moments(call.team(), x, valid, mean, variance);
}

void normalise(Call& call) {
  const Images x = wide_enough(call.arguments.images());
  const float* mean = call.arguments.per_channel(x);
  const Finish finish = take_finish(call, x);
  float* y = call.results.like(x);
  normalisation::forward(call.team(), x, mean, finish, y);
}

void normalise_backward(Call& call) {
  Buffers &arguments = call.arguments, &results = call.results;
  normalisation::Backward b;
  b.x = wide_enough(arguments.images());
  b.valid = arguments.per_image(b.x);
  b.mean = arguments.per_channel(b.x);
  b.inverse_deviation = arguments.per_channel(b.x);
  b.scale = arguments.per_channel(b.x);
  b.bias = arguments.per_channel(b.x);
  b.of_y = arguments.like(b.x);
  b.of_x = results.like(b.x);
  b.of_scale = results.per_channel(b.x);
  b.of_bias = results.per_channel(b.x);
  b.relu = call.settings.next();
  const bool shortcut = call.settings.next();
  b.y = shortcut ? arguments.like(b.x) : nullptr;
  b.of_shortcut = shortcut ? results.like(b.x) : nullptr;
  normalisation::backward(call.team(), b);
}

}  // namespace
}  // namespace jaxcl

#define JAXCL_EXPORT extern "C" __attribute__((visibility("default")))
#define JAXCL_HANDLER(name)                                            \
  JAXCL_EXPORT XLA_FFI_Error* jaxcl_##name(XLA_FFI_CallFrame* frame) { \
    return jaxcl::handle(frame, jaxcl::name);                          \
  }

JAXCL_EXPORT int jaxcl_lanes() { return jaxcl::kLanes; }
JAXCL_HANDLER(convolve)
JAXCL_HANDLER(window_gradient)
JAXCL_HANDLER(sparse_product)
JAXCL_HANDLER(moments)
JAXCL_HANDLER(normalise)
JAXCL_HANDLER(normalise_backward)
