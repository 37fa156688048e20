// What a kernel asks of whatever runs its threads.
#pragma once

struct Dimension { unsigned x; };
struct Place { Dimension thread, block, block_size, grid_size; };
using Entry = void (*)(const void* bytes, long size);

extern "C" {
const Place& shim_place();
void shim_sync_block();
// The word of the lane whose number differs from this one's in the bits of `distance`.
unsigned long long shim_exchange(unsigned long long word, int distance);
void shim_fail(const char* reason);
}
