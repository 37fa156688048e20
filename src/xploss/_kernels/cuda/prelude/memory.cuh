// ---- Arrays, and the elements of them that a thread holds at once. ----

template <class T, int N> struct Pack {
    T items[N];
    DEVICE T& operator[](int k) { return items[k]; }
    DEVICE const T& operator[](int k) const { return items[k]; }
};

// One number for each of some nested loops, outermost first. Strides count elements.
template <int Rank> using Point = Pack<Index, Rank>;

template <int Rank> DEVICE Point<Rank> locate(Index index, const Point<Rank>& sizes) {
    Point<Rank> point;
#pragma unroll
    for (int loop = Rank - 1; loop > 0; --loop) {
        const Index outer = (unsigned long long)index / (unsigned long long)sizes[loop];
        point[loop] = index - outer * sizes[loop];
        index = outer;
    }
    point[0] = index;
    return point;
}

template <int Rank> DEVICE Point<Rank> following(Point<Rank> point, const Point<Rank>& sizes) {
    bool carry = true;
#pragma unroll
    for (int loop = Rank - 1; loop > 0; --loop) {
        point[loop] += carry;
        carry = point[loop] == sizes[loop];
        if (carry) point[loop] = 0;
    }
    point[0] += carry;
    return point;
}

template <int Rank> DEVICE Index offset(const Point<Rank>& point, const Point<Rank>& strides) {
    Index sum = 0;
#pragma unroll
    for (int loop = 0; loop < Rank; ++loop) sum += point[loop] * strides[loop];
    return sum;
}

// Stands for a pointer into the array 0, 1, 2, ..., which needs no memory.
struct Position {
    Index first;
    DEVICE Position operator+(Index steps) const { return {first + steps}; }
    DEVICE Index operator[](Index steps) const { return first + steps; }
};

// `Runs` runs of `Width` neighbouring elements, whose starts are `gap` apart.
template <int Width, int Runs> struct Span {
    static constexpr int count = Width * Runs;
    Index first, gap;
};

// A run in memory. Its alignment is what lets it move in 128-bit loads and stores.
template <class T, int Width>
struct alignas(Width * sizeof(T) < 16 ? Width * sizeof(T) : 16) Run {
    T items[Width];
};

template <class T, int Width, int Runs>
DEVICE auto load(const T* data, Span<Width, Runs> span) {
    Pack<decltype(widen(*data)), Width * Runs> values;
#pragma unroll
    for (int r = 0; r < Runs; ++r) {
        const Run<T, Width> run = *(const Run<T, Width>*)(data + span.first + r * span.gap);
#pragma unroll
        for (int k = 0; k < Width; ++k) values[r * Width + k] = widen(run.items[k]);
    }
    return values;
}

// Uses streaming stores, so that a result does not push the row that is being read out of the
// cache. A plain assignment would also let the compiler split the run into one store for each
// element.
template <class R> DEVICE void write_run(R* to, const R& run) {
    if constexpr (sizeof(R) % sizeof(uint4) == 0) {
        uint4 words[sizeof(R) / sizeof(uint4)];
        memcpy(words, &run, sizeof(R));
#pragma unroll
        for (int i = 0; i < sizeof(R) / sizeof(uint4); ++i) __stcs((uint4*)to + i, words[i]);
    } else {
        *to = run;
    }
}

template <class T, class Values, int Width, int Runs>
DEVICE void store(T* data, Span<Width, Runs> span, const Values& values) {
#pragma unroll
    for (int r = 0; r < Runs; ++r) {
        Run<T, Width> run;
#pragma unroll
        for (int k = 0; k < Width; ++k) put(run.items[k], values[r * Width + k]);
        write_run((Run<T, Width>*)(data + span.first + r * span.gap), run);
    }
}

// Where each element of a span lies, for the arrays that are not contiguous.
template <int Width, int Runs, int Rank>
DEVICE auto locate(Span<Width, Runs> span, const Point<Rank>& sizes) {
    Pack<Point<Rank>, Width * Runs> points;
#pragma unroll
    for (int k = 0; k < Width * Runs; ++k) {
        points[k] = k % Width ? following(points[k - 1], sizes)
                              : locate(span.first + k / Width * span.gap, sizes);
    }
    return points;
}

// How many of `count` elements come before the first one at which every array is aligned for a run.
// If the arrays are never all aligned, it is `count`.
template <int Width, class Lead, class... Others>
DEVICE Index unaligned_head(Index count, const Lead* lead, const Others*... others) {
    using Address = unsigned long long;
    const Index head = (0 - (Address)lead / sizeof(Lead)) % Width;
    const bool agree =
        (true && ... && (((Address)others + head * sizeof(Others)) % alignof(Run<Others, Width>) == 0));
    return agree && head < count ? head : count;
}

// The nearest index that lies within `count` elements.
DEVICE Index clamp(Index index, Index count) {
    return index < 0 ? 0 : index < count ? index : count - 1;
}
