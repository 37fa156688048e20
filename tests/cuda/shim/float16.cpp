// Conversions to and from half precision, which not every compiler has a type for.

#include <cmath>

extern "C" float from_float16(unsigned short bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                       : exponent     ? std::ldexp(1024 + fraction, exponent - 25)
                                      : std::ldexp(fraction, -24);
    return bits >> 15 ? -size : size;
}

extern "C" unsigned short to_float16(float x) {
    const int sign = std::signbit(x) << 15;
    const float size = std::fabs(x);
    if (!(size < 65520)) return sign | (std::isnan(x) ? 0x7e00 : 0x7c00);
    const int exponent = size < 0x1p-14 ? -14 : std::ilogb(size);
    return sign | (((exponent + 14) << 10) + (int)std::rint(std::ldexp(size, 10 - exponent)));
}
