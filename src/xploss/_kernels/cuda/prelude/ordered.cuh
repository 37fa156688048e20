// ---- Whole rows in a block's own memory. The whole block must call each function. ----

template <class T> DEVICE T* claim(double*& memory, Index count) {
    T* const buffer = (T*)memory;
    memory += (count * sizeof(T) + 7) / 8;
    return buffer;
}

template <class T> DEVICE void row_rank(int* ranks, Index, const T* x, Index count) {
    for (Index i = Block::rank(); i < count; i += Block::size()) {
        int below = 0;
        for (Index j = 0; j < count; ++j) below += j < i ? x[j] <= x[i] : x[j] < x[i];
        ranks[i] = x[i] == x[i] ? below : (int)i;
    }
}

// Two elements have the same rank only if the row has a NaN, and then its result is invalid anyway.
template <class T, class I> DEVICE void row_put(T* y, Index, const T* x, const I* to, Index count) {
    for (Index i = Block::rank(); i < count; i += Block::size()) y[clamp(to[i], count)] = x[i];
}

// The row is taken in tiles of one element per thread. In each tile, the first thread that has a
// given index adds all the terms for that index, so their order is fixed.
template <class T, class I>
DEVICE void row_add_at(T* y, Index size, const T* x, const I* to, Index count) {
    for (Index i = Block::rank(); i < size; i += Block::size()) y[i] = 0;
    for (Index tile = 0; tile < count; tile += Block::size()) {
        __syncthreads();
        const Index i = tile + Block::rank(), end = clamp(tile + Block::size(), count + 1);
        if (i >= count) continue;
        bool first = true;
        T sum = 0;
        for (Index j = tile; j < end; ++j) {
            if (to[j] != to[i]) continue;
            first = first && j >= i;
            sum += x[j];
        }
        if (first) y[clamp(to[i], size)] += sum;
    }
}

template <bool Reverse, class T> DEVICE void row_running_max(T* y, Index, const T* x, Index count) {
    T top = x[Reverse ? count - 1 : 0];
    for (Index step = 0; step < count && Block::rank() == 0; ++step) {
        const Index i = Reverse ? count - 1 - step : step;
        y[i] = top = x[i] > top ? x[i] : top;
    }
}

template <bool Reverse, class T>
DEVICE void row_recurrence(T* y, Index, const T* x, const T* factor, Index count) {
    double total = 0;
    for (Index step = 0; step < count && Block::rank() == 0; ++step) {
        const Index i = Reverse ? count - 1 - step : step;
        y[i] = total = x[i] + (factor ? factor[i] * total : total);
    }
}

template <bool Reverse, class T> DEVICE void row_recurrence(T* y, Index, const T* x, Index count) {
    row_recurrence<Reverse>(y, count, x, (const T*)nullptr, count);
}
