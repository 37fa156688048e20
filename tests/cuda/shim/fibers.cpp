// Runs the threads of a block as fibers of the calling thread, each until it has to wait.

#undef _FORTIFY_SOURCE  // which would refuse a jump from one stack to another
#include <setjmp.h>
#include <ucontext.h>

#include "scheduler.h"

namespace {

constexpr unsigned most_threads = 1024, warp_size = 32, stack_size = 1 << 17;

struct Barrier { unsigned arrived, generation; };

jmp_buf caller, fibers[most_threads];
char stacks[most_threads][stack_size];
unsigned started, idle_turns;
Place place;
Barrier block_barrier, warp_barriers[most_threads / warp_size], block_end;
unsigned long long words[2][most_threads];

Entry entry;
const void* bytes;
long size;
const char* failure;

void run_blocks();

// Each fiber is made once. After that a jump is enough, and needs no system call.
[[noreturn]] void resume(unsigned thread) {
    place.thread.x = thread;
    if (thread < started) _longjmp(fibers[thread], 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stacks[started++], .ss_flags = 0, .ss_size = stack_size};
    makecontext(&context, run_blocks, 0);
    setcontext(&context);
    __builtin_unreachable();
}

// Lets the next of the `count` threads in this one's group run.
void yield(unsigned count) {
    const unsigned thread = place.thread.x;
    if (++idle_turns > 2 * most_threads) shim_fail("some threads never reach a barrier");
    if (!_setjmp(fibers[thread])) resume(thread - thread % count + (thread + 1) % count);
}

void wait(Barrier& barrier, unsigned count) {
    const unsigned generation = barrier.generation;
    idle_turns = 0;
    if (++barrier.arrived == count) barrier = {0, generation + 1};
    while (barrier.generation == generation) yield(count);
}

void run_blocks() {
    for (;;) {
        entry(bytes, size);
        const unsigned generation = block_end.generation;
        idle_turns = 0;
        if (++block_end.arrived == place.block_size.x) {
            block_end = {0, generation + 1};
            if (!_setjmp(fibers[place.thread.x])) _longjmp(caller, 1);
        }
        while (block_end.generation == generation) yield(place.block_size.x);
    }
}

}  // namespace

const Place& shim_place() { return place; }

void shim_sync_block() { wait(block_barrier, place.block_size.x); }

unsigned long long shim_exchange(unsigned long long word, int distance) {
    const unsigned thread = place.thread.x;
    Barrier& barrier = warp_barriers[thread / warp_size];
    // A lane can be one exchange ahead of the others, so two sets of words take turns.
    unsigned long long* turn = words[barrier.generation % 2];
    turn[thread] = word;
    wait(barrier, warp_size);
    return turn[thread ^ distance];
}

void shim_fail(const char* reason) {
    failure = reason;
    started = block_barrier.arrived = block_end.arrived = 0;
    for (Barrier& barrier : warp_barriers) barrier.arrived = 0;
    _longjmp(caller, 1);
}

// Runs the first `blocks_to_run` blocks of a grid, last to first. Returns why it failed, if it did.
extern "C" const char* shim_launch(
    Entry kernel, unsigned blocks, unsigned threads, const void* arguments, long argument_size,
    unsigned blocks_to_run
) {
    if (!blocks || !threads || threads > most_threads || threads % warp_size) return "bad grid";
    entry = kernel, bytes = arguments, size = argument_size, failure = nullptr;
    place = {{0}, {blocks_to_run}, {threads}, {blocks}};
    while (!failure && place.block.x--) {
        if (!_setjmp(caller)) resume(0);
    }
    return failure;
}
