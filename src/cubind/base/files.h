// Whole-file reads and writes.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace cubind {

/// Throws InvalidArgument for anything but a readable regular file of at most `limit_bytes`.
std::string read_file(const std::filesystem::path& path, size_t limit_bytes);

/// Writes aside and renames, so that a reader sees the old file or the new one. Throws Error and leaves nothing.
void write_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace cubind
