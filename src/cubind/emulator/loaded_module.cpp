#include <cstring>
#include <mutex>

#include "cubind/emulator/emulator.h"
#include "cubind/emulator/program.h"

namespace cubind::emulator {

uint64_t bits_of(const Term& constant, Type type) {
  if (!type.is_float() || type.bits < 32) return constant.bits;
  if (constant.kind == Term::Kind::kFloat32) {
    return type.bits == 32 ? constant.bits : round_to(type, as_float(constant.bits));
  }
  const Type written = constant.kind == Term::Kind::kFloat64 ? kF64 : kB64;
  return round_to(type, value_of(constant.bits, written));
}

LoadedModule::LoadedModule(std::string ptx) : text(std::move(ptx)), syntax(parse_module(text)) {
  for (size_t index = 0; index < syntax.functions.size(); ++index) {
    const Definition& function = syntax.functions[index];
    if (function.body.data() != nullptr || !functions.contains(function.name)) functions[function.name] = index;
  }
  for (const Variable& variable : syntax.variables) {
    variables[variable.name] = regions.size();
    const bool has_memory = variable.space == Space::kGlobal || variable.space == Space::kConst;
    const int64_t bytes = has_memory ? variable.bytes : 0;
    memory.push_back(zeroed<std::byte>(bytes));
    regions.push_back({std::string(variable.name), memory.back().get(), bytes, variable.space == Space::kGlobal});
  }
  for (size_t index = 0; index < regions.size(); ++index) {
    const Variable& variable = syntax.variables[index];
    if (regions[index].bytes == 0) continue;
    std::byte* next = regions[index].data;
    for (const Term& value : variable.initial) {
      uint64_t bits = bits_of(value, variable.type);
      if (value.kind == Term::Kind::kName) {
        const auto address = address_of(value.name);
        if (!address) throw InvalidArgument("this PTX is damaged: ", value.name, " is not declared");
        bits = (*address + value.bits) >> value.shift;
      }
      std::memcpy(next, &bits, variable.type.bytes());
      next += variable.type.bytes();
    }
  }
}

std::optional<uint64_t> LoadedModule::address_of(std::string_view name) const {
  if (const auto found = functions.find(name); found != functions.end())
    return base_of(kFunctionWindow) + found->second;
  const auto found = variables.find(name);
  if (found == variables.end()) return std::nullopt;
  return base_of(kFirstVariableWindow + found->second);
}

const Program& load(const Kernel& kernel) {
  const Image& image = *kernel.image;
  if (image.kind != Image::Kind::kPtx) {
    throw Unsupported(kernel.name, " is a cubin, and the emulator runs PTX; make its module from CUDA C++ or PTX, and ",
                      "make its Plan while emulating");
  }
  static ForkSafeMutex mutex;
  static auto* modules = new std::map<std::string, LoadedModule>;
  static auto* programs = new std::map<std::pair<std::string, std::string>, Program>;
  const std::scoped_lock lock(mutex);
  const std::pair key(image.digest, kernel.symbol);
  if (const auto found = programs->find(key); found != programs->end()) return found->second;
  const LoadedModule& module = modules->try_emplace(image.digest, image.bytes).first->second;
  return programs->emplace(key, link(module, kernel.symbol, kernel.name)).first->second;
}

}  // namespace cubind::emulator
