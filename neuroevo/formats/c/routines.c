/* What exported code may call, in place of a library. An export copies the routines that it needs.
 * A blank line parts two routines, and each calls only those above it. */

static uint32_t to_bits(float x)
{
    union { float number; uint32_t bits; } word;
    word.number = x;
    return word.bits;
}

static float from_bits(uint32_t bits)
{
    union { float number; uint32_t bits; } word;
    word.bits = bits;
    return word.number;
}

static int is_finite(float x)
{
    return (to_bits(x) & 0x7f800000u) != 0x7f800000u;
}

static int is_zero(float x)
{
    return (to_bits(x) & 0x7fffffffu) == 0;
}

/* Zero for a subnormal number, as on the processors that run the policy. */
static float flushed(float x)
{
    return to_bits(x) & 0x7f800000u ? x : from_bits(to_bits(x) & 0x80000000u);
}

static float absolute(float x)
{
    return from_bits(to_bits(x) & 0x7fffffffu);
}

static float clipped(float x, float low, float high)
{
    return x < low ? low : x > high ? high : x;
}

static float with_sign_of(float x, float sign)
{
    return from_bits(to_bits(x) | (to_bits(sign) & 0x80000000u));
}

/* The nearest whole number. A tie goes to the even one. */
static float nearest(float x)
{
    float large = absolute(x) + 8388608.0f;
    return absolute(x) < 8388608.0f ? with_sign_of(large - 8388608.0f, x) : x;
}

static float round_down(float x)
{
    float whole = nearest(x);
    return whole > x ? whole - 1.0f : whole;
}

static int32_t to_int(float x)
{
    return absolute(x) < 2147483648.0f ? (int32_t)x : 0;
}

static uint32_t to_unsigned(float x)
{
    return x > 0.0f && x < 4294967296.0f ? (uint32_t)x : 0;
}

/* What is left of x after whole multiples of y, with the sign of x. */
static float left_over(float x, float y)
{
    float rest = absolute(x), divisor = absolute(y), part = divisor;
    if (!is_finite(x) || !(divisor > 0.0f)) return from_bits(0x7fc00000u);
    if (rest < divisor) return x;
    while (part <= 0.5f * rest) part *= 2.0f;
    for (; part >= divisor; part *= 0.5f) {
        if (rest >= part) rest -= part;
    }
    return with_sign_of(rest, x);
}

/* Correctly rounded, one binary digit at a time. */
static float square_root(float x)
{
    int exponent = (int)(to_bits(x) >> 23 & 0xff), shift = 28 - exponent % 2;
    if (exponent == 0) return with_sign_of(0.0f, x);
    if (!(x > 0.0f)) return from_bits(0x7fc00000u);
    if (!is_finite(x)) return x;
    uint64_t rest = (uint64_t)((to_bits(x) & 0x7fffffu) | 0x800000u) << shift, root = 0;
    for (uint64_t digit = (uint64_t)1 << 50; digit; digit >>= 2) {
        int fits = rest >= root + digit;
        if (fits) rest -= root + digit;
        root = (root >> 1) + (fits ? digit : 0);
    }
    return (float)(int32_t)(2 * root + (rest != 0)) * from_bits((uint32_t)(126 + (exponent - 150 - shift) / 2) << 23);
}

/* a * b + c with a single rounding: one instruction where the processor has it, and else in whole numbers. */
static float fused(float a, float b, float c)
{
#if defined(__GNUC__) && defined(__OPTIMIZE__) && (defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA))
    return flushed(__builtin_fmaf(a, b, c));
#else
    uint32_t x = to_bits(a), y = to_bits(b), z = to_bits(c);
    int ex = (int)(x >> 23 & 0xff), ey = (int)(y >> 23 & 0xff), ez = (int)(z >> 23 & 0xff);
    if (!ex || !ey || !ez || ex == 0xff || ey == 0xff) return flushed(a * b + c);
    if (ez == 0xff) return c; /* even if a * b alone would overflow */
    /* Each term is a whole number of 61 or 62 bits, times a power of two. */
    int64_t product = (int64_t)((x & 0x7fffffu) | 0x800000u) * (((y & 0x7fffffu) | 0x800000u) << 7) * 128;
    int64_t addend = (int64_t)((z & 0x7fffffu) | 0x800000u) << 37;
    int gap = (ex + ey - 314) - (ez - 187), power = gap > 0 ? ex + ey - 314 : ez - 187;
    int64_t large = gap > 0 ? product : addend, small = gap > 0 ? addend : product;
    uint32_t sign = (gap > 0 ? x ^ y : z) & 0x80000000u;
    if (gap < 0) gap = -gap;
    if (gap > 62) gap = 62;
    small = small >> gap | (small >> gap << gap != small); /* the last bit tells of all that were shifted out */
    int64_t sum = (x ^ y ^ z) >> 31 ? large - small : large + small;
    if (sum == 0) return 0.0f;
    uint32_t bits = to_bits((float)sum) ^ sign;
    int exponent = (int)(bits >> 23 & 0xff) + power;
    if (exponent <= 0) return from_bits(bits & 0x80000000u);
    if (exponent >= 0xff) return from_bits((bits & 0x80000000u) | 0x7f800000u);
    return from_bits((bits & 0x807fffffu) | (uint32_t)exponent << 23);
#endif
}

/* An entry of a table that has so many bits for each, the lowest bits first. */
static int unpack(const ROM uint8_t *table, uint32_t index, int bits)
{
    uint32_t first = index * (uint32_t)bits;
    unsigned pair = table[first / 8] | (unsigned)table[first / 8 + 1] << 8;
    return (int)(pair >> first % 8 & ((1u << bits) - 1));
}

/* The place of the largest value: the first of equals, or the first NaN. */
static Index largest(const float *values, Index count)
{
    Index best = 0;
    for (Index i = 1; i < count && values[best] == values[best]; i++) {
        if (!(values[i] <= values[best])) best = i;
    }
    return best;
}

/* JAX's random numbers: Threefry-2x32 with 20 rounds (Salmon and others, 2011), of the block (0, counter). */
static void threefry(const uint32_t *key, uint32_t counter, uint32_t *block)
{
    static const ROM uint8_t rotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
    uint32_t schedule[3] = {key[0], key[1], key[0] ^ key[1] ^ 0x1bd11bdau};
    uint32_t a = key[0], b = counter + key[1];
    for (uint32_t group = 1; group <= 5; group++) {
        for (uint32_t turn = 4 * group - 4; turn < 4 * group; turn++) {
            a += b;
            b = (b << rotations[turn % 8] | b >> (32 - rotations[turn % 8])) ^ a;
        }
        a += schedule[group % 3];
        b += schedule[(group + 1) % 3] + group;
    }
    block[0] = a;
    block[1] = b;
}

/* From 0 up to 1, as jax.random.uniform draws it at this place of an array. */
static float uniform(const uint32_t *key, uint32_t place)
{
    uint32_t block[2];
    threefry(key, place, block);
    return from_bits((block[0] ^ block[1]) >> 9 | 0x3f800000u) - 1.0f;
}
