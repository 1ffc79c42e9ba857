// The memory of large results and temporaries, as an allocator for NumPy (NEP 49).
//
// Fresh memory takes a page fault for each page, and the system clears it first. That is slower than most programs are
// to fill it. So a block that is freed is kept for a moment, and serves the next array of about its size:
//
//     for frame in frames: show(f(frame))        only the first result is fresh
//
// What is kept never lifts the total more than `SPARE` above the most that was in use at once.
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

namespace {
constexpr size_t PAGE = 4096, MEBIBYTE = 1 << 20, SPARE = 256 * MEBIBYTE;
// From these sizes on: huge pages, as NumPy asks for, and leave to the system to take back a block that is kept.
constexpr size_t HUGE_FROM = 4 * MEBIBYTE, RECLAIMABLE_FROM = 32 * MEBIBYTE;
constexpr int MOST_KEPT = 64;
constexpr long long KEPT_MILLISECONDS = 2000;

// It lies just before the data.
struct Block {
  void* allocation;
  size_t size;
  long long freed_at;

  void* data() { return this + 1; }
  static Block* of(void* data) { return (Block*)data - 1; }

  void advise(int advice) {
    const uintptr_t page = getpagesize();  // On Arm it may be 16 or 64 KB.
    const uintptr_t first = ((uintptr_t)data() + page - 1) / page * page, end = ((uintptr_t)data() + size) / page * page;
    madvise((void*)first, end - first, advice);
  }
};

pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
struct Locked {
  Locked() { pthread_mutex_lock(&mutex); }
  ~Locked() { pthread_mutex_unlock(&mutex); }
};

Block* kept[MOST_KEPT];  // The oldest is first.
int kept_count;
size_t kept_bytes, used_bytes, most_used_bytes, made;
bool has_sweeper, wants_huge_pages;

Block* take_kept(int position) {
  Block* const block = kept[position];
  memmove(kept + position, kept + position + 1, (--kept_count - position) * sizeof(Block*));
  kept_bytes -= block->size;
  return block;
}

void drop_oldest() { free(take_kept(0)->allocation); }

void drop_all() {
  while (kept_count) drop_oldest();
  most_used_bytes = used_bytes;
}

// Data starts on a cache line, and each block's on another of a page. Arrays that are read in step then share no set.
Block* fresh_block(size_t size) {
  char* const allocation = size < SIZE_MAX / 2 ? (char*)malloc(size + PAGE + sizeof(Block)) : nullptr;
  if (!allocation) return nullptr;
  char* const earliest = allocation + sizeof(Block);
  Block* const block = Block::of(earliest + (2048 + 576 * made++ - (uintptr_t)earliest) % PAGE);
  *block = {allocation, size};
  if (wants_huge_pages && size >= HUGE_FROM) block->advise(MADV_HUGEPAGE);
  return block;
}

void* allocate(void*, size_t size) {
  const Locked locked;
  Block* block = nullptr;
  for (int n = kept_count - 1; n >= 0 && !block; --n) {
    if (size <= kept[n]->size && kept[n]->size - size <= size / 8) block = take_kept(n);
  }
  if (!block) {
    const size_t most = used_bytes + size > most_used_bytes ? used_bytes + size : most_used_bytes;
    while (kept_count && used_bytes + size + kept_bytes > most + SPARE) drop_oldest();
    if (!(block = fresh_block(size))) drop_all(), block = fresh_block(size);
    if (!block) return nullptr;
  }
  used_bytes += block->size;
  if (used_bytes > most_used_bytes) most_used_bytes = used_bytes;
  return block->data();
}

// A thread that lives while anything is kept.
void* sweep(void*) {
  for (;;) {
    usleep(KEPT_MILLISECONDS * 1000 / 4);
    const Locked locked;
    while (kept_count && ps::milliseconds() - kept[0]->freed_at > KEPT_MILLISECONDS) drop_oldest();
    if (!kept_count) return drop_all(), has_sweeper = false, nullptr;
  }
}

void release(void*, void* data, size_t) {
  if (!data) return;
  Block* const block = Block::of(data);
  if (block->size >= RECLAIMABLE_FROM) block->advise(MADV_FREE);
  const Locked locked;
  if (kept_count == MOST_KEPT) drop_oldest();
  block->freed_at = ps::milliseconds();
  kept[kept_count++] = block;
  kept_bytes += block->size, used_bytes -= block->size;
  if (pthread_t sweeper; !has_sweeper && !pthread_create(&sweeper, nullptr, sweep, nullptr)) {
    pthread_detach(sweeper);
    has_sweeper = true;
  }
  if (!has_sweeper) drop_all();
}

void* allocate_zeros(void*, size_t count, size_t itemsize) {
  void* const data = allocate(nullptr, count * itemsize);
  return data ? memset(data, 0, count * itemsize) : nullptr;
}

// For `ndarray.resize`.
void* reallocate(void*, void* old, size_t size) {
  void* const data = allocate(nullptr, size);
  if (data && old) {
    memcpy(data, old, size < Block::of(old)->size ? size : Block::of(old)->size);
    release(nullptr, old, 0);
  }
  return data;
}

// A child would have to copy each page of what its parent kept, and has no sweeper.
__attribute__((constructor)) void prepare_memory() {
  const auto in_child = [] { drop_all(), has_sweeper = false, pthread_mutex_unlock(&mutex); };
  pthread_atfork([] { pthread_mutex_lock(&mutex); }, [] { pthread_mutex_unlock(&mutex); }, in_child);
}

// NumPy's PyDataMem_Handler.
const struct {
  char name[127];
  uint8_t version;
  void* context;
  decltype(allocate)* malloc;
  decltype(allocate_zeros)* calloc;
  decltype(reallocate)* realloc;
  decltype(release)* free;
} handler = {"polysched", 1, nullptr, allocate, allocate_zeros, reallocate, release};
}  // namespace

EXPORTED const void* polysched_memory_handler(bool huge_pages) { return wants_huge_pages = huge_pages, &handler; }

EXPORTED void polysched_release_memory() {
  const Locked locked;
  drop_all();
}
