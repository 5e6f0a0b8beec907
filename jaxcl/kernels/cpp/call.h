// One call from XLA, whose operands are checked as they are taken. This uses XLA's C interface,
// since its C++ header takes longer to compile than all the kernels do.
#pragma once

#include <sys/mman.h>

#include <new>

#include "team.h"
#include "vectors.h"
#include "xla/ffi/api/c_api.h"

namespace jaxcl {

struct Refusal {
  const char* reason;
};

inline void require(bool condition, const char* reason) {
  if (!condition) throw Refusal{reason};
}

// The arguments of a call, or its results, to be taken in order.
class Buffers {
 public:
  Buffers(void** buffers, Index count) : next_(buffers), end_(buffers + count) {}

  bool all_taken() const { return next_ == end_; }

  Images images() {
    const XLA_FFI_Buffer& b = take(XLA_FFI_DataType_F32, 4);
    return {static_cast<float*>(b.data), b.dims[0], b.dims[1], b.dims[2], b.dims[3]};
  }
  float* like(const Images& other) {
    const Images own = images();
    require(own.count == other.count && own.height == other.height && own.width == other.width &&
                own.channels == other.channels,
            "jaxcl's kernel needs these images to have the same shape");
    return own.data;
  }
  float* per_channel(const Images& x) {
    return static_cast<float*>(line(XLA_FFI_DataType_F32, x.channels));
  }
  const bool* per_image(const Images& x) {
    return static_cast<bool*>(line(XLA_FFI_DataType_PRED, x.count));
  }

 private:
  void* line(XLA_FFI_DataType dtype, Index length) {
    const XLA_FFI_Buffer& b = take(dtype, 1);
    require(b.dims[0] == length, "jaxcl's kernel needs one value for each channel or image");
    return b.data;
  }

  __attribute__((noinline)) const XLA_FFI_Buffer& take(XLA_FFI_DataType dtype, Index rank) {
    require(!all_taken(), "jaxcl's kernel was given too few arrays");
    const XLA_FFI_Buffer& b = *static_cast<XLA_FFI_Buffer*>(*next_++);
    require(b.dtype == dtype && b.rank == rank, "jaxcl's kernel needs another dtype or rank");
    require(*std::min_element(b.dims, b.dims + rank) > 0, "jaxcl's kernel takes no empty array");
    return b;
  }

  void **next_, **end_;
};

// The integers of a call's one attribute, to be taken in order.
class Settings {
 public:
  explicit Settings(const XLA_FFI_Attrs& attrs) {
    require(attrs.size == 1 && attrs.types[0] == XLA_FFI_AttrType_ARRAY,
            "jaxcl's kernel needs one array of settings");
    const XLA_FFI_Array& array = *static_cast<XLA_FFI_Array*>(attrs.attrs[0]);
    require(array.dtype == XLA_FFI_DataType_S64, "jaxcl's kernel needs its settings as int64");
    next_ = static_cast<const Index*>(array.data), end_ = next_ + array.size;
  }

  bool all_taken() const { return next_ == end_; }

  Index next() {
    require(!all_taken(), "jaxcl's kernel was given too few settings");
    return *next_++;
  }

 private:
  const Index *next_, *end_;
};

// XLA takes a program's memory from the system anew for each call, and small pages then cost a
// fifth of a large step in faults.
inline void ask_for_huge_pages([[maybe_unused]] const XLA_FFI_Buffer& result) {
#ifdef MADV_HUGEPAGE
  constexpr Index kPage = 1 << 21;
  Index bytes = sizeof(float);
  for (Index axis = 0; axis < result.rank; ++axis) bytes *= result.dims[axis];
  const Index start = reinterpret_cast<std::intptr_t>(result.data);
  const Index first = round_up(start, kPage), end = (start + bytes) / kPage * kPage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

struct Call {
  Buffers arguments, results;
  Settings settings;
  const XLA_FFI_CallFrame* frame;

  // To be called once all has been taken.
  Team team() {
    const Index devices = settings.next();
    require(arguments.all_taken() && results.all_taken() && settings.all_taken(),
            "jaxcl's kernel was given too many arrays or settings");
    for (Index i = 0; i < frame->rets.size; ++i) {
      ask_for_huge_pages(*static_cast<XLA_FFI_Buffer*>(frame->rets.rets[i]));
    }
    return {frame, devices};
  }
};

inline XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame, void (*kernel)(Call&)) {
  auto* extension = frame->extension_start;  // Its type's name depends on the version of jaxlib.
  if (extension && extension->type == XLA_FFI_Extension_Metadata) {  // XLA asks on registering.
    XLA_FFI_Metadata& metadata =
        *reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                            XLA_FFI_API_MINOR};
    metadata.traits = 0;
    return nullptr;
  }
  const auto error = [frame](const char* message, XLA_FFI_Error_Code code) {
    XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message, code};
    return frame->api->XLA_FFI_Error_Create(&args);
  };
  try {
    Call call{{frame->args.args, frame->args.size},
              {frame->rets.rets, frame->rets.size},
              Settings(frame->attrs),
              frame};
    kernel(call);
    return nullptr;
  } catch (const Refusal& refusal) {
    return error(refusal.reason, XLA_FFI_Error_Code_INVALID_ARGUMENT);
  } catch (const std::bad_alloc&) {
    return error("jaxcl's kernel ran out of memory", XLA_FFI_Error_Code_RESOURCE_EXHAUSTED);
  }
}

}  // namespace jaxcl
