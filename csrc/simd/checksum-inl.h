// NH, the hash of UMAC (Black et al., 1999). With a random key, two different inputs of one length
// have the same sum with probability at most 2^-32.

typedef std::uint64_t Pairs __attribute__((vector_size(4 * kLanes)));

// Adds the key to each word, and multiplies neighbouring words into 64 bits.
FASTDT_INLINE Pairs keyed_products(const std::byte* data, const std::uint32_t* key) {
  Words words, keys;
  std::memcpy(&words, data, sizeof words);
  std::memcpy(&keys, key, sizeof keys);
  const Pairs pairs = (Pairs)(words + keys);
#if FASTDT_LANES == 16
  return (Pairs)_mm512_maskz_mul_epu32(0xff, (__m512i)pairs, (__m512i)(pairs >> 32));
#elif FASTDT_LANES == 8
  return (Pairs)_mm256_mul_epu32((__m256i)pairs, (__m256i)(pairs >> 32));
#else
  return (pairs & 0xffffffff) * (pairs >> 32);
#endif
}

std::uint64_t checksum(const std::byte* data, std::size_t size, const std::uint32_t* key) {
  constexpr std::size_t kLine = 64, kAhead = 2048;
  Pairs sums{};
  const auto add_line = [&](const std::byte* line) __attribute__((always_inline)) {
    FASTDT_UNROLL for (std::size_t i = 0; i < kLine; i += sizeof sums, key += kLanes) {
      sums += keyed_products(line + i, key);
    }
  };
  for (; size >= kLine; data += kLine, size -= kLine) {
    __builtin_prefetch(data + kAhead);  // the processor's own prefetcher stops at each page
    add_line(data);
  }
  if (size > 0) {
    std::byte last[kLine] = {};
    std::memcpy(last, data, size);
    add_line(last);
  }
  std::uint64_t total = 0;
  for (int i = 0; i < kLanes / 2; ++i) total += sums[i];
  return total;
}
