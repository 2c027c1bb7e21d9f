#include "cubind/base/arch.h"

#include <charconv>

#include "cubind/base/error.h"

namespace cubind {

Arch Arch::parse(std::string_view text) {
  std::string name = normalize_choice(text);
  std::erase_if(name, [](char letter) { return letter == '_' || letter == '.' || letter == '-'; });
  std::string_view digits = name;
  for (const std::string_view prefix : {"sm", "compute"}) {
    if (digits.starts_with(prefix)) digits.remove_prefix(prefix.size());
  }
  Arch arch;
  if (digits.ends_with('a') || digits.ends_with('f')) {
    arch.suffix = digits.back();
    digits.remove_suffix(1);
  }
  const char* end = digits.data() + digits.size();
  const bool parsed = std::from_chars(digits.data(), end, arch.sm).ptr == end;
  const int oldest = arch.suffix == 0 ? 75 : (arch.suffix == 'a' ? 90 : 100);
  if (!parsed || arch.sm < oldest || arch.sm > 999) {
    throw InvalidArgument("\"", text, "\" is not a GPU architecture; write one from sm_75 on, such as sm_80, sm_89, ",
                          "sm_90a or sm_100a");
  }
  return arch;
}

Arch Arch::of_card(int sm) { return {.sm = sm, .suffix = sm >= 90 ? 'a' : '\0'}; }

std::string Arch::name() const { return concat("sm_", sm, suffix == 0 ? std::string() : std::string(1, suffix)); }

int DeviceInfo::largest_cluster() const {
  if (arch.sm < 90) return 1;
  return arch.sm == 90 ? 16 : 8;
}

DeviceInfo DeviceInfo::typical(Arch arch) {
  int64_t smem_kib = 99;
  if (arch.sm == 75) smem_kib = 64;
  if (arch.sm == 80 || arch.sm == 87) smem_kib = 163;
  if (arch.sm >= 90 && arch.sm < 120) smem_kib = kHopperSmemBytes / 1024;
  return {.name = arch.name(), .arch = arch, .sm_count = arch.sm < 100 ? 144 : 256, .smem_bytes = smem_kib * 1024};
}

}  // namespace cubind
