// The threads behind a program's OpenMP pragmas. native.py links the calls that g++ makes of them to this file, so no
// other library's OpenMP is touched.
//
// A parallel loop is cut into one share for each thread. OpenMP would wait until each thread has run its own, and so
// stall for a whole time slice whenever one is off its core. Here a share is only *offered* to its worker: whoever is
// done with its own takes those that nobody has started. An idle worker keeps giving its core away, so if another
// process wants that core, the worker loses it while it holds no share.
//
// support.py puts codegen/cpu/caller.h before this file.
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define EXPORTED extern "C" __attribute__((visibility("default")))

namespace {
constexpr long long MICROSECOND = 1000, MILLISECOND = 1000 * MICROSECOND;
// A waiting thread gives way so often. It sleeps once it has waited so long: a worker for work, a caller for a share.
constexpr long long TURN = 50 * MICROSECOND, WORKER_PATIENCE = MILLISECOND, CALLER_PATIENCE = 200 * MICROSECOND;

// From OMP_NUM_THREADS, and from a container's quota. Zero if there is none.
int wanted_threads, quota_threads;

template <class T> T load(const T& place) { return __atomic_load_n(&place, __ATOMIC_SEQ_CST); }
template <class T> void store(T& place, T value) { __atomic_store_n(&place, value, __ATOMIC_RELEASE); }
template <class T> T add(T& place, T value) { return __atomic_fetch_add(&place, value, __ATOMIC_SEQ_CST); }
bool change(int& place, int from, int to) {
  return load(place) == from && __atomic_compare_exchange_n(&place, &from, to, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
}

long long nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}
void sleep_while(int& word, int value, const timespec* most) { syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, value, most); }
void wake(int& word) { syscall(SYS_futex, &word, FUTEX_WAKE_PRIVATE, INT_MAX); }

// The mode says how floats round, and whether subnormal ones vanish. A share has the caller's, whoever runs it.
#if defined(__x86_64__)
void relax() { __builtin_ia32_pause(); }
void finish_stores() { __builtin_ia32_sfence(); }  // Those that go past the caches are in no order otherwise.
unsigned float_mode() { return __builtin_ia32_stmxcsr() & ~0x3f; }  // The low bits only record what has happened.
void set_float_mode(unsigned mode) { __builtin_ia32_ldmxcsr(mode); }
#elif defined(__aarch64__)
void relax() { asm volatile("yield"); }
void finish_stores() {}
unsigned float_mode() { return __builtin_aarch64_get_fpcr(); }
void set_float_mode(unsigned mode) { __builtin_aarch64_set_fpcr(mode); }
#else
void relax() {}
void finish_stores() {}
unsigned float_mode() { return 0; }
void set_float_mode(unsigned) {}
#endif

// Spins until a condition holds, and gives way at each `TURN`.
struct Spinner {
  long long gave_way = nanoseconds();

  template <class Condition> bool waits_for(Condition holds, long long patience) {
    const long long start = nanoseconds();
    for (long long now = start; now - start < patience; now = nanoseconds()) {
      if (now - gave_way > TURN) sched_yield(), gave_way = nanoseconds();
      for (int spins = 0; spins < 16; ++spins, relax()) {
        if (holds()) return true;
      }
    }
    return false;
  }
};

// The iterations of a loop with `schedule(dynamic)`, which threads take a chunk at a time.
struct Iterations { long first, end, step, chunk; };

struct Share {
  void (*body)(void*);
  void* data;
  int number, count;
  unsigned mode;
  long* chunks_taken;
  Iterations iterations;
};

// What this thread is running.
__thread Share* running;
__thread ps::Call* current_call;

void run(Share share) {
  Share* const outer = running;  // A handler of a signal may make a call of its own.
  running = &share;
  share.body(share.data);
  running = outer;
}

struct Team;

// A worker, and the share that is meant for it.
struct alignas(128) Seat {
  enum { EMPTY, OFFERED, TAKEN, AWAITED };  // The caller sleeps until a share that is awaited ends.
  int state;
  Share share;
  Team* team;
  pthread_t thread;

  bool run_if_offered() {
    if (!change(state, OFFERED, TAKEN)) return false;
    if (float_mode() != share.mode) set_float_mode(share.mode);
    run(share);
    finish_stores();
    if (__atomic_exchange_n(&state, EMPTY, __ATOMIC_SEQ_CST) == AWAITED) wake(state);
    return true;
  }

  // On the calling thread, which still has to run the handlers of signals.
  void wait() {
    const auto has_ended = [&] { return load(state) == EMPTY; };
    if (has_ended() || Spinner().waits_for(has_ended, CALLER_PATIENCE) || !change(state, TAKEN, AWAITED)) return;
    const timespec nap = {0, 20 * MILLISECOND};
    while (!has_ended()) {
      sleep_while(state, AWAITED, &nap);
      if (current_call->is_due()) current_call->run_handlers();
    }
  }
};

// Enough for the most processors that Linux supports.
struct Cores {
  cpu_set_t sets[8] = {};
  Cores() { sched_getaffinity(0, sizeof sets, sets); }
  int count() const { return CPU_COUNT_S(sizeof sets, sets); }
  bool operator==(const Cores& other) const { return CPU_EQUAL_S(sizeof sets, sets, other.sets); }
};

// The workers of one calling thread. They run on its cores.
struct Team {
  const Cores cores;
  Seat* seats;
  int workers = 0, sleepers = 0, alarm = 0;
  bool is_disbanded = false;
  alignas(128) bool is_busy = false;
  long long checked = 0;
  alignas(128) long chunks_taken;

  Team() {
    int threads = quota_threads && quota_threads < cores.count() ? quota_threads : cores.count();
    if (wanted_threads) threads = wanted_threads;
    seats = (Seat*)aligned_alloc(alignof(Seat), threads * sizeof(Seat));
    // If the system allows no more threads, the team is smaller.
    while (seats && workers < threads - 1) {
      Seat& seat = seats[workers] = Seat{Seat::EMPTY, {}, this};
      if (pthread_create(&seat.thread, nullptr, work, &seat)) break;
      pthread_setname_np(seat.thread, "polysched");
      store(workers, workers + 1);
    }
  }

  void disband() {
    store(is_disbanded, true);
    wake_sleepers();
    for (int n = 0; n < workers; ++n) pthread_join(seats[n].thread, nullptr);
    free(seats);
    free(this);
  }

  void wake_sleepers() {
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    if (load(sleepers)) add(alarm, 1), wake(alarm);
  }

  static void* work(void* given) {
    Seat& own = *(Seat*)given;
    Team& team = *own.team;
    const auto is_needed = [&] { return load(own.state) == Seat::OFFERED || load(team.is_disbanded); };
    for (Spinner spinner; !load(team.is_disbanded);) {
      if (!spinner.waits_for(is_needed, WORKER_PATIENCE)) {
        const int alarm = load(team.alarm);
        add(team.sleepers, 1);
        if (!is_needed()) sleep_while(team.alarm, alarm, nullptr);
        add(team.sleepers, -1);
        spinner = {};
      }
      // Its own share, and then those of its neighbours that are away.
      for (Seat* seat = &own; seat < team.seats + load(team.workers) && seat->run_if_offered();) ++seat;
    }
    return nullptr;
  }

  void share_out(Share share) {
    is_busy = true;
    finish_stores();
    chunks_taken = 0;
    share.chunks_taken = &chunks_taken, share.count = workers + 1, share.mode = float_mode();
    for (int n = 0; n < workers; ++n) {
      seats[n].share = share, seats[n].share.number = n + 1;
      store<int>(seats[n].state, Seat::OFFERED);
    }
    wake_sleepers();
    run(share);
    for (int n = 0; n < workers; ++n) seats[n].run_if_offered();
    for (int n = 0; n < workers; ++n) seats[n].wait();
    is_busy = false;
  }

  // Whether the calling thread has been moved to other cores. It looks once in each tick of the coarse clock.
  bool is_outdated() {
    const long long now = ps::milliseconds();
    return now != checked && (checked = now, !(cores == Cores()));
  }
};

// A team ends with its thread. A forked child has none of its parent's workers, and starts its own.
pthread_key_t team_key;
__attribute__((constructor)) void prepare_teams() {
  pthread_key_create(&team_key, [](void* team) { ((Team*)team)->disband(); });
  pthread_atfork(nullptr, nullptr, [] { pthread_setspecific(team_key, nullptr); });
}
}  // namespace

inline void* operator new(size_t, Team* room) noexcept { return room; }

namespace {
// Null if the calling thread has to work alone.
Team* free_team() {
  Team* team = (Team*)pthread_getspecific(team_key);
  if (team && team->is_busy) return nullptr;
  if (!team || team->is_outdated()) {
    if (team) team->disband();
    team = new ((Team*)aligned_alloc(alignof(Team), sizeof(Team))) Team;
    pthread_setspecific(team_key, team);
  }
  return team;
}
}  // namespace

EXPORTED void polysched_limit_threads(int wanted, int quota) { wanted_threads = wanted, quota_threads = quota; }

// Runs a program's function, and lets go of Python's lock meanwhile.
using Function = void(const void* arguments, ps::Call& call);
EXPORTED void polysched_call(Function* const* function, const void* arguments, const ps::Caller* caller) {
  ps::Call call{*caller};
  ps::Call* const outer = current_call;
  current_call = &call;
  (*function)(arguments, call);
  current_call = outer;
  finish_stores();
  call.end();
}

// The entry points of libgomp that g++ uses for `parallel for`. `threads` is 1 if the loop's `if` clause is false.
EXPORTED void polysched_GOMP_parallel_loop_nonmonotonic_dynamic(
    void (*body)(void*), void* data, unsigned threads, long first, long end, long step, long chunk, unsigned) {
  long chunks_taken = 0;
  const Share whole = {body, data, 0, 1, 0, &chunks_taken, {first, end, step, chunk}};
  Team* const team = threads == 1 ? nullptr : free_team();
  team ? team->share_out(whole) : run(whole);
}
EXPORTED void polysched_GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags) {
  polysched_GOMP_parallel_loop_nonmonotonic_dynamic(body, data, threads, 0, 0, 1, 1, flags);
}
EXPORTED bool polysched_GOMP_loop_nonmonotonic_dynamic_next(long* from, long* to) {
  const auto [first, end, step, chunk] = running->iterations;  // A generated loop counts upwards.
  *from = first + add(*running->chunks_taken, 1L) * chunk * step;
  *to = end - *from < chunk * step ? end : *from + chunk * step;
  return *from < end;
}
EXPORTED bool polysched_GOMP_loop_nonmonotonic_dynamic_start(
    long first, long end, long step, long chunk, long* from, long* to) {
  running->iterations = {first, end, step, chunk};
  return polysched_GOMP_loop_nonmonotonic_dynamic_next(from, to);
}
EXPORTED void polysched_GOMP_loop_end_nowait() {}
EXPORTED int polysched_omp_get_thread_num() { return running->number; }
EXPORTED int polysched_omp_get_num_threads() { return running->count; }
