// Runs nvcc, for what NVRTC cannot compile, through the cache.
#pragma once

#include <functional>
#include <memory>

#include "cubind/base/arch.h"
#include "cubind/base/process.h"
#include "cubind/driver/nvrtc.h"
#include "cubind/jit/includes.h"

namespace cubind {

inline constexpr std::string_view kNvccWayOut = "install cubind[nvcc] or a CUDA 13 toolkit, and g++";

bool has_nvcc();

/// A folder with a source, its options and its embedded headers, in which nvcc runs once or more.
class NvccJob {
 public:
  /// The name of the source in the folder. A quoted "../name" must find nothing beside the folder.
  static constexpr std::string_view kSource = "0/1/2/3/4/5/6/7/cubind_source.cu";

  /// `suffix` follows the source's text.
  NvccJob(const Source& source, const Includes& includes, std::string_view suffix, Arch arch);

  /// With the source's options. If it gives false, the log says why.
  bool run(std::vector<std::string> arguments);
  [[nodiscard]] std::string read(std::string_view name) const;
  void write(std::string_view name, std::string_view bytes) const;

  [[nodiscard]] const std::string& log() const { return log_; }
  /// The headers and static libraries from outside the folder that nvcc has read.
  [[nodiscard]] std::vector<std::filesystem::path> files_read() const;

 private:
  bool run_once(std::vector<std::string> arguments);

  const Source* source_;
  TemporaryFolder folder_;
  std::filesystem::path nvcc_;
  std::vector<std::string> options_;
  std::vector<std::filesystem::path> libraries_;
  std::string log_;
};

/// What `compile` makes of a job, or has made of an equal one whose files are all unchanged. `purpose` tells such
/// functions apart. Throws Unsupported without nvcc.
std::shared_ptr<const NvrtcOutput> cached_nvcc(std::string_view purpose, const Source& source, std::string_view suffix,
                                               Arch arch, const std::function<NvrtcOutput(NvccJob&)>& compile);

}  // namespace cubind
