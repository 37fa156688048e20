// ---- Running reductions. Each starts empty, takes terms, and can absorb another lane's. ----

template <class T> DEVICE T from_lane(T x, int distance) {
    return __shfl_xor_sync(0xffffffffu, x, distance);
}

template <int N, class T> DEVICE T pairwise_sum(const T* terms) {
    if constexpr (N == 1) return terms[0];
    else return pairwise_sum<N / 2>(terms) + pairwise_sum<N / 2>(terms + N / 2);
}

// A sum, beside the sum of what each addition rounded away. That keeps it accurate at any length
// without doubles, which many GPUs compute at 1/64 of the rate.
template <class T> struct Sum {
    T high, low;
    static DEVICE Sum empty() { return {0, 0}; }
    DEVICE void add(T x) {
        const T sum = high + x, taken = sum - high;
        low += (high - (sum - taken)) + (x - taken);
        high = sum;
    }
    DEVICE void absorb(Sum other) {
        low += other.low;
        add(other.high);
    }
    DEVICE Sum of_lane(int distance) const {
        return {from_lane(high, distance), from_lane(low, distance)};
    }
    // If the sum is infinite, its correction `low` is NaN and is left out.
    template <class As = T> DEVICE As result() const { return low != low ? high : (As)high + low; }

    // Multiplies the sum by exp(shift), for shift <= 0. With expm1, many small shifts lose no more
    // accuracy than one large shift.
    DEVICE void decay(T shift) {
        if (shift > (T)-0.5) {
            add(result() * exponential_less_one(shift));
        } else {
            *this = {result() * exponential(shift), 0};
        }
    }
};

// A sum with no correction, for a count or for the few terms of a warp's lanes.
template <class T> struct PlainSum {
    T number;
    static DEVICE PlainSum empty() { return {0}; }
    DEVICE void absorb(PlainSum other) { number += other.number; }
    DEVICE PlainSum of_lane(int distance) const { return {from_lane(number, distance)}; }
};

template <class T> struct Maximum {
    T peak;
    static DEVICE Maximum empty() { return {-INF}; }
    DEVICE void add(T x) { peak = larger(peak, x); }
    DEVICE void absorb(Maximum other) { add(other.peak); }
    DEVICE Maximum of_lane(int distance) const { return {from_lane(peak, distance)}; }
    DEVICE T result() const { return peak; }
};

struct Any {
    int found;
    static DEVICE Any empty() { return {0}; }
    DEVICE void add(bool x) { found |= x; }
    DEVICE void absorb(Any other) { found |= other.found; }
    DEVICE Any of_lane(int distance) const { return {from_lane(found, distance)}; }
    DEVICE bool result() const { return found; }
};

template <class Reduction, class T, int N>
DEVICE void add_all(Reduction& reduction, const Pack<T, N>& terms) {
#pragma unroll
    for (int k = 0; k < N; ++k) reduction.add(terms[k]);
}

// One corrected addition serves the whole pack.
template <class T, int N> DEVICE void add_all(Sum<T>& sum, const Pack<T, N>& terms) {
    sum.add(pairwise_sum<N>(terms.items));
}

// The maximum of x and the sum of exp(x - maximum), in one pass. The elements that equal the
// maximum are counted in `peaks`. The other terms are summed apart in `tail`, so that a tail far
// below 1 keeps its digits.
template <class T> struct OnlineSoftmax {
    T peak;
    PlainSum<T> peaks;
    Sum<T> tail;
    static DEVICE OnlineSoftmax empty() { return {-INF, {0}, Sum<T>::empty()}; }

    DEVICE void rise_to(T higher) {
        if (higher == peak) return;
        tail.add(peaks.number);
        tail.decay(peak - higher);
        peaks = {0};
        peak = higher;
    }

    template <int N> DEVICE void add(const Pack<T, N>& x) {
        Maximum<T> highest = {peak};
        add_all(highest, x);
        rise_to(highest.peak);
        Pack<T, N> below;
#pragma unroll
        for (int k = 0; k < N; ++k) {
            const T term = exponential_of_difference(x[k] - peak);
            if (x[k] == peak) peaks.number += 1;
            below[k] = x[k] == peak ? 0 : term;
        }
        add_all(tail, below);
    }

    template <class Team> DEVICE void combine() {
        rise_to(Team::combine(Maximum<T>{peak}).peak);
        peaks = Team::combine(peaks);
        tail = Team::combine(tail);
    }

    // The sum minus 1. It is NaN for a row in which every logit is -inf.
    DEVICE T rest() const {
        return peak == -INF ? NOT_A_NUMBER : (peaks.number - 1) + tail.result();
    }
    DEVICE T total() const { return 1 + rest(); }
};
