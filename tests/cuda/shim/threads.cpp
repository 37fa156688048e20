// Replays recorded launches with a real thread for each CUDA thread, for the sanitizers to watch.
// Each buffer is a heap block of its exact size. In the end each must hold what was recorded.

#include <pthread.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "scheduler.h"

extern const Entry entries[];

namespace {

constexpr unsigned most_threads = 1024, warp_size = 32;

struct Buffer {
    long recorded_address;
    std::vector<char> expected;
    char* data;
};

thread_local Place place;
thread_local unsigned exchanges;
pthread_barrier_t block_barrier, warp_barriers[most_threads / warp_size];
unsigned long long words[2][most_threads];

void read_bytes(void* to, long size) {
    if (std::fread(to, 1, size, stdin) != (size_t)size) shim_fail("the recording is cut short");
}

long read_word() {
    long word;
    read_bytes(&word, sizeof word);
    return word;
}

Buffer read_buffer() {
    const long address = read_word(), is_input = read_word(), size = read_word();
    Buffer buffer{address, std::vector<char>(size), nullptr};
    read_bytes(buffer.expected.data(), size);
    if (posix_memalign((void**)&buffer.data, 256, size)) shim_fail("out of memory");
    is_input ? std::memcpy(buffer.data, buffer.expected.data(), size)
             : std::memset(buffer.data, 0xff, size);
    return buffer;
}

long relocated(long word, const std::vector<Buffer>& buffers) {
    for (const Buffer& buffer : buffers) {
        const unsigned long offset = (unsigned long)word - buffer.recorded_address;
        if (offset < buffer.expected.size()) return (long)(buffer.data + offset);
    }
    return word;
}

void replay_launch(const std::vector<Buffer>& buffers) {
    const Entry entry = entries[read_word()];
    const unsigned blocks = read_word(), threads = read_word();
    std::vector<long> arguments(read_word() / sizeof(long));
    for (long& word : arguments) word = relocated(read_word(), buffers);

    pthread_barrier_init(&block_barrier, nullptr, threads);
    std::vector<std::jthread> workers;
    for (unsigned thread = 0; thread < threads; ++thread) {
        workers.emplace_back([&, thread] {
            for (unsigned block = 0; block < blocks; ++block) {
                place = {{thread}, {block}, {threads}, {blocks}};
                entry(arguments.data(), arguments.size() * sizeof(long));
                shim_sync_block();
            }
        });
    }
    workers.clear();  // which joins them
    pthread_barrier_destroy(&block_barrier);
}

}  // namespace

const Place& shim_place() { return place; }

void shim_sync_block() { pthread_barrier_wait(&block_barrier); }

unsigned long long shim_exchange(unsigned long long word, int distance) {
    const unsigned thread = place.thread.x;
    unsigned long long* turn = words[exchanges++ % 2];  // a lane can be one exchange ahead
    turn[thread] = word;
    pthread_barrier_wait(&warp_barriers[thread / warp_size]);
    return turn[thread ^ distance];
}

void shim_fail(const char* reason) {
    std::fprintf(stderr, "%s\n", reason);
    std::_Exit(1);
}

int main() {
    for (auto& barrier : warp_barriers) pthread_barrier_init(&barrier, nullptr, warp_size);
    std::vector<Buffer> buffers(read_word());
    for (Buffer& buffer : buffers) buffer = read_buffer();
    for (long launches = read_word(); launches > 0; --launches) replay_launch(buffers);
    for (Buffer& buffer : buffers) {
        if (std::memcmp(buffer.data, buffer.expected.data(), buffer.expected.size())) {
            shim_fail("a buffer differs from the recording");
        }
        std::free(buffer.data);
    }
}
