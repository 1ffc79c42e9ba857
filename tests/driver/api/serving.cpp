#include "serving.h"

#include <pthread.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <mutex>

#include "driver.h"

namespace {

auto& lock = everlasting<std::mutex>();
auto& settings = everlasting<std::map<std::string, long>>();
auto& counts = everlasting<std::map<std::string, long>>();
auto& lacking = everlasting<std::string>();
pid_t started_by = 0;

// cuda.h turns cuMemAlloc into cuMemAlloc_v2.
std::string without_version(const char* function) { return std::string(function, std::strcspn(function, "_")); }

__attribute__((constructor)) void keep_the_lock_usable_after_a_fork() {
  pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });
}

__attribute__((destructor)) void fail_if_anything_was_lacking() {
  if (lacking.empty()) return;
  std::fprintf(stderr, "mock driver: this run has failed, because %s", lacking.c_str());
  std::fflush(nullptr);
  _exit(70);
}

}  // namespace

long setting(const std::string& name, long usual) {
  if (settings.count(name)) return settings[name];
  const char* text = std::getenv(("MOCK_" + name).c_str());
  return text ? std::atol(text) : usual;
}

long& count(const std::string& name) { return counts[name]; }

CUresult serve_unstarted(const char* function, const std::function<void()>& work) {
  const std::lock_guard guard(lock);
  const std::string name = without_version(function);
  static const bool logs = setting("LOG", 0);
  CUresult status = CUDA_SUCCESS;
  ++count(name);
  try {
    if (const auto planted = settings.find(name); planted != settings.end()) throw Refusal{CUresult(planted->second)};
    work();
  } catch (const Refusal& refusal) {
    status = refusal.status;
  } catch (const Lacking& what) {
    const std::string line = "the mock lacks " + what.what + " (in " + name + ")\n";
    std::fprintf(stderr, "mock driver: %s", line.c_str());
    lacking += line;
    status = CUDA_ERROR_NOT_SUPPORTED;
  }
  if (logs) std::fprintf(stderr, "mock driver: %s gives %d\n", name.c_str(), status);
  return status;
}

CUresult serve(const char* function, const std::function<void()>& work) {
  return serve_unstarted(function, [&] {
    require(started_by == getpid(), CUDA_ERROR_NOT_INITIALIZED);
    work();
  });
}

CUresult cuInit(unsigned flags) {
  return serve_unstarted(__func__, [&] {
    require(flags == 0);
    require(!started_by || started_by == getpid(), CUDA_ERROR_NOT_INITIALIZED);
    require(device_count() > 0, CUDA_ERROR_NO_DEVICE);
    started_by = getpid();
  });
}

// What tests/driver/control.py calls.
extern "C" {

long mockCount(const char* name) {
  const std::lock_guard guard(lock);
  return count(name);
}

// If the name is an entry point's, it returns this value from now on. A negative one takes the setting back.
void mockSet(const char* name, long value) {
  const std::lock_guard guard(lock);
  if (value < 0) settings.erase(name);
  else settings[name] = value;
}

// Whoever takes it answers for the failure.
const char* mockTakeLacking() {
  static auto& taken = everlasting<std::string>();
  const std::lock_guard guard(lock);
  taken = lacking;
  lacking.clear();
  return taken.c_str();
}

CUresult mockLacks(const char* function) {
  return serve_unstarted(function, [] { throw Lacking{"this call"}; });
}
}
