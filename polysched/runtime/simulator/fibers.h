// Stacks that take turns on one processor.
#pragma once

#include <sys/mman.h>

#include <new>

#if defined(__x86_64__) && defined(__ELF__) && !defined(PORTABLE_FIBERS)

// swapcontext makes a system call each time, and is some twenty times slower than this.
extern "C" void switch_stacks(void** save, void* load);
asm(R"(
  .pushsection .text
  .hidden switch_stacks
  .globl switch_stacks
switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

struct Context {
  void* stack_pointer;

  void start(char* stack, size_t bytes, void (*function)()) {
    // Six registers, the address that `ret` jumps to, and a slot that aligns the stack as a call would.
    void** frame = (void**)(stack + bytes) - 8;
    frame[6] = (void*)function;
    frame[7] = nullptr;
    stack_pointer = frame;
  }
  void switch_to(Context& other) { switch_stacks(&stack_pointer, other.stack_pointer); }
};

#else

#include <ucontext.h>

struct Context {
  ucontext_t state;

  void start(char* stack, size_t bytes, void (*function)()) {
    getcontext(&state);
    state.uc_stack.ss_sp = stack;
    state.uc_stack.ss_size = bytes;
    state.uc_link = nullptr;
    makecontext(&state, function, 0);
  }
  void switch_to(Context& other) { swapcontext(&state, &other.state); }
};

#endif

// Zeroed memory that costs nothing until it is touched.
inline char* reserve(size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return (char*)memory;
}

struct Fiber : Context {
  // Twice the local memory that a GPU gives a thread.
  static constexpr size_t BYTES = 1 << 20, GUARD = 1 << 16;
  char* stack = nullptr;

  // `function` never returns. The tops of the stacks are staggered by `number`, or all would share a few cache sets.
  void restart(unsigned number, void (*function)()) {
    if (!stack) {
      char* memory = reserve(GUARD + BYTES);
      mprotect(memory, GUARD, PROT_NONE);
      stack = memory + GUARD;
    }
    start(stack, BYTES - number * 320 % 32768, function);
  }
  bool holds(size_t address) const { return address - size_t(stack) < BYTES; }
};
