// The container of every stored format: a magic word, a version, little-endian fields and a checksum.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace cubind {

struct Format {
  std::string_view magic;
  uint32_t version;        ///< The one that is written. Every version from 1 to this one is read.
  std::string_view title;  ///< For messages.
};

class ArchiveWriter {
 public:
  explicit ArchiveWriter(const Format& format);

  void integer(int64_t value);
  void text(std::string_view bytes);
  void count(size_t value) { integer(static_cast<int64_t>(value)); }
  template <class Enum>
  void choice(Enum value) {
    integer(static_cast<int64_t>(value));
  }

  std::string finish() &&;

 private:
  std::string bytes_;
};

/// Throws InvalidArgument on anything that is cut short, changed or out of range.
class ArchiveReader {
 public:
  /// `bytes` must outlive the reader.
  ArchiveReader(const Format& format, std::string_view bytes);

  [[nodiscard]] uint32_t version() const { return version_; }

  int64_t integer();
  int64_t integer(int64_t lowest, int64_t highest);
  std::string text();
  bool flag() { return integer(0, 1) != 0; }
  size_t count(size_t limit) { return static_cast<size_t>(integer(0, static_cast<int64_t>(limit))); }
  template <class Enum>
  Enum choice(Enum last) {
    return static_cast<Enum>(integer(0, static_cast<int64_t>(last)));
  }

  /// Refuses bytes that are left over.
  void finish() const;
  [[noreturn]] void refuse(std::string_view why) const;

 private:
  std::string_view title_;
  std::string_view rest_;
  uint32_t version_ = 0;
};

}  // namespace cubind
