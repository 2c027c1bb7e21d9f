#include "cubind/base/archive.h"

#include "cubind/base/error.h"
#include "cubind/base/hash.h"

namespace cubind {

ArchiveWriter::ArchiveWriter(const Format& format) : bytes_(format.magic) { integer(format.version); }

// Integers are zigzag-coded, seven bits to a byte.
void ArchiveWriter::integer(int64_t value) {
  uint64_t code = static_cast<uint64_t>(value) << 1 ^ static_cast<uint64_t>(value >> 63);
  for (; code >= 0x80; code >>= 7) bytes_ += static_cast<char>(code | 0x80);
  bytes_ += static_cast<char>(code);
}

void ArchiveWriter::text(std::string_view bytes) {
  count(bytes.size());
  bytes_ += bytes;
}

std::string ArchiveWriter::finish() && {
  bytes_ += digest_of(bytes_);
  return std::move(bytes_);
}

ArchiveReader::ArchiveReader(const Format& format, std::string_view bytes) : title_(format.title) {
  if (!bytes.starts_with(format.magic)) throw InvalidArgument("these bytes are not a cubind ", title_);
  if (bytes.size() <= format.magic.size() + kDigestBytes) refuse("it is cut short");
  const std::string_view body = bytes.substr(0, bytes.size() - kDigestBytes);
  if (digest_of(body) != bytes.substr(body.size())) refuse("its checksum does not match");
  rest_ = body.substr(format.magic.size());
  version_ = static_cast<uint32_t>(integer(1, UINT32_MAX));
  if (version_ > format.version) {
    throw InvalidArgument("this ", title_, " has format version ", version_, ", and this cubind reads up to version ",
                          format.version, "; upgrade cubind");
  }
}

int64_t ArchiveReader::integer() {
  uint64_t code = 0;
  for (int shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
    const auto byte = static_cast<uint8_t>(rest_.front());
    rest_.remove_prefix(1);
    code |= uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return static_cast<int64_t>(code >> 1 ^ (0 - (code & 1)));
  }
  refuse("a number is cut short");
}

int64_t ArchiveReader::integer(int64_t lowest, int64_t highest) {
  const int64_t value = integer();
  if (value < lowest || value > highest) refuse(concat(value, " is outside ", lowest, "..", highest));
  return value;
}

std::string ArchiveReader::text() {
  const size_t size = count(INT64_MAX);
  if (size > rest_.size()) refuse("a string is cut short");
  std::string bytes(rest_.substr(0, size));
  rest_.remove_prefix(size);
  return bytes;
}

void ArchiveReader::finish() const {
  if (!rest_.empty()) refuse(concat(rest_.size(), " bytes are left over"));
}

void ArchiveReader::refuse(std::string_view why) const {
  throw InvalidArgument("this ", title_, " is damaged: ", why, "; make it again");
}

}  // namespace cubind
