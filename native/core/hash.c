/* This file has the keyed hash that finds changed pages. `memory/hash.ptx` is its GPU version.
 *
 * The hash is NH, four times over. Lane j sums (a + key[i + 2j]) * (b + key[i + 2j + 1]) over each
 * pair a, b of 32-bit words, where i is the index of a. The additions wrap at 32 bits, and the sum
 * at 64. A page is padded with zeros to a multiple of 16 bytes.
 */
#include <string.h>

#include "overspill.h"

#define LANES 4
#define BLOCK 16

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "digests are stored");

static void add_block(const uint32_t *key, const char *data, size_t size, uint64_t *sums) {
    uint32_t words[BLOCK / 4] = {0};
    memcpy(words, data, size);
    for (size_t i = 0; i < BLOCK / 4; i += 2)
        for (size_t lane = 0; lane < LANES; lane++)
            sums[lane] += (uint64_t)(words[i] + key[i + 2 * lane]) *
                          (uint32_t)(words[i + 1] + key[i + 2 * lane + 1]);
}

#ifdef __x86_64__
#include <immintrin.h>

/* Hash as many whole vectors as there are, and return how many bytes that was. */
__attribute__((target("avx2"))) static size_t add_vectors(const uint32_t *key, const char *data,
                                                          size_t size, uint64_t *digest) {
    __m256i sums[LANES] = {0};
    size_t at = 0;
    for (; at + sizeof *sums <= size; at += sizeof *sums) {
        __m256i words = _mm256_loadu_si256((const __m256i *)(data + at));
#pragma GCC unroll 4
        for (size_t lane = 0; lane < LANES; lane++) {
            const __m256i *shifted = (const __m256i *)(key + at / 4 + 2 * lane);
            __m256i keyed = _mm256_add_epi32(words, _mm256_loadu_si256(shifted));
            sums[lane] = _mm256_add_epi64(sums[lane],
                                          _mm256_mul_epu32(keyed, _mm256_srli_epi64(keyed, 32)));
        }
    }
    for (size_t lane = 0; lane < LANES; lane++)
        for (size_t part = 0; part < 4; part++) digest[lane] += (uint64_t)sums[lane][part];
    return at;
}
#endif

static void hash_page(const uint32_t *key, const char *data, size_t size, uint64_t *digest) {
    uint64_t sums[LANES] = {0};
    size_t at = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) at = add_vectors(key, data, size, sums);
#endif
    for (; at + BLOCK <= size; at += BLOCK) add_block(key + at / 4, data + at, BLOCK, sums);
    if (at < size) add_block(key + at / 4, data + at, size - at, sums);
    memcpy(digest, sums, sizeof sums);
}

void ovs_hash(const uint32_t *key, const ovs_span *pages, size_t count, uint64_t *digests) {
    for (size_t i = 0; i < count; i++)
        hash_page(key, (const char *)pages[i].address, pages[i].size, digests + LANES * i);
}
