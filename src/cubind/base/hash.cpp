#include "cubind/base/hash.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

namespace cubind {
namespace {

static_assert(std::endian::native == std::endian::little, "words are copied as they lie in memory");

using State = std::array<uint64_t, 8>;
using Words = std::array<uint64_t, 16>;
constexpr size_t kBlockBytes = sizeof(Words);

constexpr State kInitial = {0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B, 0xA54FF53A5F1D36F1,
                            0x510E527FADE682D1, 0x9B05688C2B3E6C1F, 0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179};

/// One permutation of the message words per round, a hex digit each, first word leftmost.
constexpr std::array<uint64_t, 10> kSchedule = {
    0x0123456789ABCDEF, 0xEA489FD61C02B753, 0xB8C052FDAE367194, 0x7931DCBE265A40F8, 0x905724AFE1BC683D,
    0x2C6A0B834D75FE19, 0xC51FED4A0763928B, 0xDB7EC13950F4862A, 0x6FE9B308C2D714A5, 0xA2847615FB9E3CD0};

void compress(State& state, const Words& message, uint64_t bytes_so_far, bool last) {
  Words v;
  std::ranges::copy(state, v.begin());
  std::ranges::copy(kInitial, v.begin() + 8);
  v[12] ^= bytes_so_far;
  if (last) v[14] = ~v[14];
#pragma GCC unroll 12
  for (int round = 0; round < 12; ++round) {
#pragma GCC unroll 8
    for (int mix = 0; mix < 8; ++mix) {
      const int diagonal = mix / 4;
      uint64_t& a = v[mix % 4];
      uint64_t& b = v[4 + (mix + diagonal) % 4];
      uint64_t& c = v[8 + (mix + 2 * diagonal) % 4];
      uint64_t& d = v[12 + (mix + 3 * diagonal) % 4];
      const uint64_t picks = kSchedule[round % 10] >> (56 - 8 * mix);
      a += b + message[picks >> 4 & 15];
      d = std::rotr(d ^ a, 32);
      c += d;
      b = std::rotr(b ^ c, 24);
      a += b + message[picks & 15];
      d = std::rotr(d ^ a, 16);
      c += d;
      b = std::rotr(b ^ c, 63);
    }
  }
  for (size_t word = 0; word < state.size(); ++word) state[word] ^= v[word] ^ v[word + 8];
}

}  // namespace

std::string digest_of(std::string_view bytes) {
  State state = kInitial;
  state[0] ^= 0x01010000 | kDigestBytes;
  size_t done = 0;
  do {
    const size_t count = std::min(kBlockBytes, bytes.size() - done);
    Words message{};
    if (count > 0) std::memcpy(message.data(), bytes.data() + done, count);
    done += count;
    compress(state, message, done, done == bytes.size());
  } while (done < bytes.size());
  std::string digest(kDigestBytes, '\0');
  std::memcpy(digest.data(), state.data(), kDigestBytes);
  return digest;
}

std::string to_hex(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const char byte : bytes) {
    text += kDigits[static_cast<uint8_t>(byte) >> 4];
    text += kDigits[static_cast<uint8_t>(byte) & 15];
  }
  return text;
}

}  // namespace cubind
