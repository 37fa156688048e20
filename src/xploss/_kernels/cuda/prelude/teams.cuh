// ---- Teams: the threads that share one row. ----
// The grid has `count()` teams of `size()` threads. This is thread `rank()` of team `index()`.
// `combine` gives each thread the reduction of all, in a fixed order. The whole team must call it.

struct Thread {
    static DEVICE Index index() { return (Index)blockIdx.x * blockDim.x + threadIdx.x; }
    static DEVICE Index count() { return (Index)gridDim.x * blockDim.x; }
    static DEVICE int rank() { return 0; }
    static DEVICE int size() { return 1; }
    template <class Reduction> static DEVICE Reduction combine(Reduction own) { return own; }
};

struct Warp {
    static DEVICE Index index() { return Thread::index() >> 5; }
    static DEVICE Index count() { return Thread::count() >> 5; }
    static DEVICE int rank() { return threadIdx.x % 32; }
    static DEVICE int size() { return 32; }
    template <class Reduction> static DEVICE Reduction exchange(Reduction own) {
#pragma unroll
        for (int distance = 16; distance > 0; distance /= 2) own.absorb(own.of_lane(distance));
        return own;
    }
    template <class Reduction> static DEVICE Reduction combine(Reduction own) {
        return exchange(own);
    }
    // A warp's row is so short that corrections here would cost as much as its elements.
    template <class T> static DEVICE Sum<T> combine(Sum<T> own) {
        return {exchange(PlainSum<T>{own.result()}).number, 0};
    }
};

struct Block {
    static DEVICE Index index() { return blockIdx.x; }
    static DEVICE Index count() { return gridDim.x; }
    static DEVICE int rank() { return threadIdx.x; }
    static DEVICE int size() { return blockDim.x; }
    template <class Reduction> static DEVICE Reduction combine(Reduction own) {
        __shared__ Reduction of_warp[32];
        own = Warp::exchange(own);
        if (Warp::rank() == 0) of_warp[rank() / 32] = own;
        __syncthreads();
        own = Warp::rank() < size() / 32 ? of_warp[Warp::rank()] : Reduction::empty();
        __syncthreads();  // the next call writes to the same array
        return Warp::exchange(own);
    }
};

// All threads, for a loss without rows.
struct Grid {
    static DEVICE Index rank() { return Thread::index(); }
    static DEVICE Index size() { return Thread::count(); }
};

// Shares out `count` elements, one at a time.
template <class Team, class Visit> DEVICE void walk(Index count, Visit visit) {
    for (Index i = Team::rank(); i < count; i += Team::size()) visit(Span<1, 1>{i, 0});
}

enum Direction { forwards, backwards };

// Shares out `count` elements: in aligned spans from `head` on, and one at a time at both ends.
template <class Team, int Width, int Runs, Direction direction, class Visit, class VisitOne>
DEVICE void walk(Index count, Index head, Visit visit, VisitOne visit_one) {
    const Index spans = (count - head) / (Width * Runs), spanned = spans * (Width * Runs);
#pragma unroll 1
    for (Index i = Team::rank(); i < spans; i += Team::size()) {
        const Index span = direction == forwards ? i : spans - 1 - i;
        visit(Span<Width, Runs>{head + span * Width, spans * Width});
    }
#pragma unroll 1
    for (Index i = Team::rank(); i < count - spanned; i += Team::size()) {
        visit_one(Span<1, 1>{i < head ? i : i + spanned, 0});
    }
}

// Makes `visit` and `visit_one` for the walk above, from one body. A single generic lambda would
// not do, because NVRTC 13.0 takes it for host code.
#define EACH_SPAN(Width, Runs, ...) \
    [&](Span<Width, Runs> span) __VA_ARGS__, [&](Span<1, 1> span) __VA_ARGS__
#define UNROLL _Pragma("unroll")

// The sum of what each block of a kernel left in `shares`. A whole block must call it.
DEVICE double sum_of_shares(const double* shares, Index blocks) {
    auto sum = Sum<double>::empty();
    for (Index i = Block::rank(); i < blocks; i += Block::size()) sum.add(shares[i]);
    return Block::combine(sum).result();
}
