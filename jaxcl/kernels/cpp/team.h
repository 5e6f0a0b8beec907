// Sharing a kernel's tasks among XLA's threads. No result depends on how many there are.
#pragma once

#include <sched.h>

#include <atomic>
#include <new>
#include <vector>

#include "vectors.h"
#include "xla/ffi/api/c_api.h"

namespace jaxcl {

class Team {
 public:
  // `devices` run such kernels at the same time, and each gets its share of the threads.
  Team(const XLA_FFI_CallFrame* frame, Index devices) : frame_(frame) {
    std::int64_t threads = 1;
    XLA_FFI_ThreadPool_NumThreads_Args count{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE,
                                             nullptr, frame->ctx, &threads};
    succeeded(frame->api->XLA_FFI_ThreadPool_NumThreads(&count));
    size_ = std::max<Index>(1, threads / std::max<Index>(1, devices));
  }

  Index size() const { return size_; }

  // Calls task(0) to task(count - 1), in any order, and returns once all have ended.
  template <class Task>
  void each(Index count, const Task& task) const {
    run(count, &task, [](const void* own, Index i) { (*static_cast<const Task*>(own))(i); });
  }

  // Calls task(first, count) for blocks of about `most` items, as many for each thread.
  template <class Task>
  void in_blocks(Index items, Index most, const Task& task) const {
    const Index blocks = round_up(ceil_div(items, most), size_);
    const Index block = round_up(ceil_div(items, blocks), most < 8 ? 1 : 4);
    each(ceil_div(items, block),
         [&](Index i) { task(i * block, std::min(block, items - i * block)); });
  }

  // Sums what task(first, count, slice, floats) writes for parts of `least` items or more, each in
  // slices that fill `floats` together. The parts follow from the shapes alone, and so does the
  // rounding.
  template <class Task>
  void sum(Index items, Index least, Index slices, float* total, Index floats,
           const Task& task) const {
    Index parts = 1;
    while (parts < 32 && 2 * parts * least <= items && parts * floats < (1 << 20)) parts *= 2;
    const Scratch others(vectors((parts - 1) * floats));
    each(parts * slices, [&](Index number) {
      const Index i = number / slices, first = items * i / parts, end = items * (i + 1) / parts;
      task(first, end - first, number % slices, i ? others.floats() + (i - 1) * floats : total);
    });
    if (parts == 1) return;
    each(ceil_div(floats, kStretch), [&](Index stretch) {
      const Index first = stretch * kStretch, end = std::min(first + kStretch, floats);
      for (Index i = 1; i < parts; ++i) {
        const float* part = others.floats() + (i - 1) * floats;
        Index k = first;
        for (; k + kLanes <= end; k += kLanes) store(total + k, load(total + k) + load(part + k));
        for (; k < end; ++k) total[k] += part[k];
      }
    });
  }

 private:
  static constexpr Index kStretch = 1 << 14;
  using Call = void (*)(const void*, Index);

  static Index core() {
#ifdef __linux__
    return std::max(0, sched_getcpu());
#else
    return 0;
#endif
  }

  // A helper may start after the kernel has returned, so the last to leave deletes this.
  struct Work {
    Index count;
    const void* task;
    Call call;
    std::vector<std::atomic<Index>> taken;  // Of each thread's share.
    std::atomic<Index> ended{0}, holders{1};
    std::atomic<bool> out_of_memory{false};

    // A core starts on the same share of each layer, whose inputs it has written and still holds.
    void take_tasks() {
      const Index shares = taken.size(), own = core();
      for (Index turn = 0; turn < shares; ++turn) {
        const Index share = (own + turn) % shares;
        const Index first = count * share / shares, end = count * (share + 1) / shares;
        for (Index i; (i = first + taken[share]++) < end; ++ended) {
          try {
            call(task, i);
          } catch (const std::bad_alloc&) {
            out_of_memory = true;
          }
        }
      }
    }
    void leave() {
      if (--holders == 0) delete this;
    }
  };

  static void help(void* work) {
    static_cast<Work*>(work)->take_tasks();
    static_cast<Work*>(work)->leave();
  }

  // The caller takes tasks too, and never waits for a helper to start: the pool may be busy.
  __attribute__((noinline)) void run(Index count, const void* task, Call call) const {
    Work* work = new Work{count, task, call, std::vector<std::atomic<Index>>(size_)};
    for (Index i = 1; i < std::min(size_, count); ++i) {
      ++work->holders;
      XLA_FFI_ThreadPool_Schedule_Args helper{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr,
                                              frame_->ctx, help, work};
      if (!succeeded(frame_->api->XLA_FFI_ThreadPool_Schedule(&helper))) --work->holders;
    }
    work->take_tasks();
    while (work->ended < count) sched_yield();
    const bool failed = work->out_of_memory;
    work->leave();
    if (failed) throw std::bad_alloc();
  }

  // XLA may have no pool, and the caller then does all the work.
  bool succeeded(XLA_FFI_Error* error) const {
    XLA_FFI_Error_Destroy_Args destroy{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
    if (error) frame_->api->XLA_FFI_Error_Destroy(&destroy);
    return !error;
  }

  const XLA_FFI_CallFrame* frame_;
  Index size_;
};

}  // namespace jaxcl
