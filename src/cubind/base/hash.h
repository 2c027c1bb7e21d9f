// BLAKE2b-256 (RFC 7693), for cache keys and checksums.
#pragma once

#include <string>
#include <string_view>

namespace cubind {

inline constexpr size_t kDigestBytes = 32;

/// The raw digest, kDigestBytes long.
std::string digest_of(std::string_view bytes);

std::string to_hex(std::string_view bytes);

}  // namespace cubind
