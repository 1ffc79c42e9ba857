// What every entry point shares: the lock, the counts, and the two ways to fail.
//
// An entry point wraps its work in `serve`. The work throws `Refusal` where the real driver would return an error, and
// `ptx::Lacking` where the mock cannot say what the real one would do. That is never just an error to the caller, who
// might handle it: it fails the test, or else the process when it exits.
#pragma once

#include <cuda.h>

#include <memory>
#include <set>

#include "../ptx/program.h"

using ptx::Lacking;
using ptx::u32;
using ptx::u64;
using ptx::u8;

struct Refusal {
  CUresult status;
};

inline void require(bool condition, CUresult status = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw Refusal{status};
}

// Like `serve`, for the few calls that work before cuInit.
CUresult serve_unstarted(const char* function, const std::function<void()>& work);
CUresult serve(const char* function, const std::function<void()>& work);

// A number that a test has set, or else the environment's MOCK_<NAME>, or else `usual`.
long setting(const std::string& name, long usual);
// What tests can read. Each entry point's calls are counted under its name.
long& count(const std::string& name);

// The objects of one kind that the driver has handed out, so that a stale or made-up handle is refused.
template <class T> class Handles {
 public:
  explicit Handles(const char* kind) : kind_(kind) {}

  T* add(std::shared_ptr<T> object) {
    ++count(kind_);
    return (objects_[object.get()] = object).get();
  }

  const std::shared_ptr<T>& at(T* handle) const {
    const auto found = objects_.find(handle);
    require(found != objects_.end(), CUDA_ERROR_INVALID_HANDLE);
    return found->second;
  }

  void remove(T* handle) {
    require(objects_.erase(handle), CUDA_ERROR_INVALID_HANDLE);
    --count(kind_);
  }

  std::vector<std::shared_ptr<T>> in(CUcontext context) const {
    std::vector<std::shared_ptr<T>> found;
    for (const auto& [handle, object] : objects_)
      if (object->context == context) found.push_back(object);
    return found;
  }

  void remove_all_in(CUcontext context) {
    for (const auto& object : in(context)) remove(object.get());
  }

 private:
  const char* kind_;
  std::map<T*, std::shared_ptr<T>> objects_;
};

// State that is never destroyed, since Python's objects may call the driver while the process exits.
template <class T, class... Arguments> T& everlasting(Arguments... arguments) { return *new T(arguments...); }
