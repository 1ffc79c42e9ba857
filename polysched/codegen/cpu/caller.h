// How a long call learns that it is to stop. The simulator's engine uses this too.
namespace ps {
// Under names of our own, since no system header may be included.
struct Time { long seconds, nanoseconds; };
int read_clock(int clock, Time* time) noexcept asm("clock_gettime");
unsigned long this_thread() noexcept asm("pthread_self");

inline long long milliseconds() {
  Time now;
  read_clock(6, &now);  // CLOCK_MONOTONIC_COARSE
  return now.seconds * 1000LL + now.nanoseconds / 1000000;
}

// The calling thread. Mirrored in runtime/host/caller.py.
struct Caller {
  void* (*release)();      // Lets go of Python's lock,
  void (*acquire)(void*);  // and takes it back.
  int (*run_handlers)();   // Of the signals that have come. Not zero if one raised. Null where they cannot run.
};

// One call, from when it lets go of Python's lock.
struct Call {
  static constexpr long long PERIOD = 200;  // Milliseconds. To take the lock from a busy thread takes five.
  const Caller& caller;
  const unsigned long thread = this_thread();
  void* state = caller.release();
  long long due = 0;
  bool stopped = false;

  bool is_stopped() const { return __atomic_load_n(&stopped, __ATOMIC_RELAXED); }
  void end() { caller.acquire(state); }
  // It is only ever so on the calling thread, which alone may run the handlers.
  bool is_due() {
    if (!caller.run_handlers || this_thread() != thread || stopped) return false;
    if (!due) due = milliseconds() + PERIOD;
    return milliseconds() >= due;
  }
  void run_handlers() {
    caller.acquire(state);
    if (caller.run_handlers()) __atomic_store_n(&stopped, true, __ATOMIC_RELAXED);
    state = caller.release();
    due = 0;
  }
};
}  // namespace ps

