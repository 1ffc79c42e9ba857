namespace ps {
static __attribute__((noinline, cold)) bool must_stop(Call& call) {
  if (call.is_due()) call.run_handlers();
  return call.is_stopped();
}

// Counts one thread's work, and after each `Quantum` of it looks whether to stop. See polls.py.
template <long long Quantum> struct Meter {
  Call& call;
  long long left = Quantum;

  __forceinline__ bool stops(long long work) {
    if (__builtin_expect((left -= work) > 0, true)) return false;
    if (call.is_stopped() || must_stop(call)) return true;
    left = Quantum;
    return false;
  }
};
}  // namespace ps

