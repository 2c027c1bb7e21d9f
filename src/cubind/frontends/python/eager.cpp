// Recognizes an eager call that repeats an earlier one, and runs it with no Python in between.
#include <algorithm>
#include <memory>
#include <unordered_map>

#include "cubind/base/settings.h"
#include "cubind/dispatch/tunings.h"
#include "cubind/frontends/python/call_key.h"
#include "cubind/frontends/python/launcher.h"

namespace cubind::python {
namespace {

constexpr size_t kMaxRemembered = 1024;

using Objects = TupleOf<nb::any>;
using Function = nb::typed<nb::callable, nb::any(...)>;

/// The calls of one function that came down to one launch. The GIL guards it.
class Repeats {
 public:
  /// The result of the call, or None if it is new or the framework has to see it.
  [[nodiscard]] nb::typed<nb::object, nb::any> run(const Objects& arguments, const Namespace& keywords) const {
    if (entries_.empty() || !is_current()) return nb::object(nb::none());
    CallKey key(*framework_);
    if (!key.read(arguments, keywords)) return nb::object(nb::none());
    const auto found = entries_.find(key.bytes());
    if (found == entries_.end()) return nb::object(nb::none());
    // Another thread may drop the entry during the launch.
    const std::shared_ptr<const Entry> entry = found->second;
    const bool packs = !entry->pack.is_none();
    nb::object result = nb::inst_ptr<Launcher>(entry->launcher)->run(key.tensors(), key.views(), entry->order, packs);
    return packs ? entry->pack(result) : std::move(result);
  }

  /// Does nothing unless the launcher's inputs are all among the arguments. `pack` makes the result of the outputs;
  /// without one, the result is the first output.
  void remember(const Objects& arguments, const Namespace& keywords, const nb::typed<nb::object, Launcher>& launcher,
                const Objects& inputs, const nb::typed<nb::object, Function>& pack) {
    const Framework& framework = nb::cast<const Launcher&>(launcher).framework();
    auto entry = std::make_shared<Entry>(Entry{.launcher = launcher, .pack = pack});
    CallKey key(framework, &entry->pinned);
    if (!key.read(arguments, keywords)) return;
    for (PyObject* input : items_of(inputs)) {
      entry->order.push_back(std::ranges::find(key.tensors(), input) - key.tensors().begin());
      if (entry->order.back() == key.tensors().size()) return;
    }
    // Dropping an entry may run any Python code, so that waits until the table has changed.
    Entries dropped;
    if (entries_.size() >= kMaxRemembered || !is_current()) dropped.swap(entries_);
    settings_ = raw_settings();
    epoch_ = tuning_epoch();
    framework_ = &framework;
    entries_.try_emplace(std::string(key.bytes()), std::move(entry));
  }

 private:
  struct Entry {
    nb::object launcher;
    nb::object pack;
    std::vector<size_t> order;  ///< Where each of the launcher's inputs is among the call's tensors.
    std::vector<nb::object> pinned;
  };
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;  // NOLINT(readability-identifier-naming)
  };
  using Entries = std::unordered_map<std::string, std::shared_ptr<const Entry>, Hash, std::equal_to<>>;

  [[nodiscard]] bool is_current() const { return epoch_ == tuning_epoch() && raw_settings_are(settings_); }

  const Framework* framework_ = nullptr;  ///< The launchers keep it alive.
  std::string settings_;                  ///< Those under which the entries were made.
  int64_t epoch_ = 0;
  Entries entries_;
};

Framework make_framework(nb::handle exchange_api, std::vector<nb::object> plain_types,
                         nb::typed<nb::dict, nb::type_object, nb::any> containers, nb::object is_grad_enabled,
                         std::vector<nb::object> watchers, Namespace forward_mode, nb::object is_lazy,
                         nb::object copy) {
  const auto* api = static_cast<const DLPackExchangeAPI*>(nb::cast<nb::capsule>(exchange_api).data());
  if (api->header.version.major != 1 || api->dltensor_from_py_object_no_sync == nullptr) {
    throw Unsupported("the framework's DLPack exchange API has version ", api->header.version.major,
                      "; cubind needs 1");
  }
  return {api,
          std::move(plain_types),
          std::move(containers),
          std::move(is_grad_enabled),
          std::move(watchers),
          std::move(forward_mode),
          std::move(is_lazy),
          std::move(copy)};
}

}  // namespace

void bind_eager(nb::module_& module) {
  nb::class_<Framework>(module, "Framework")
      .def_static("make", make_framework)
      .def("is_unwatched", [](const Framework& self, const Objects& tensors) {
        std::vector<DLTensor> views(tensors.size());
        return self.read_unwatched(items_of(tensors), views);
      });
  nb::class_<Launcher>(module, "Launcher")
      .def(nb::init<nb::typed<nb::object, Framework>, Unconverted<std::variant<Plan, Call, EmulatedPlan>>, int,
                    nb::typed<nb::list, Spec>, nb::typed<nb::list, std::tuple<Function, Objects, Function>>, size_t>())
      .def("run", [](const Launcher& self, const Objects& inputs) {
        std::vector<DLTensor> views;
        std::vector<size_t> order;
        for (const nb::handle input : inputs) {
          order.push_back(views.size());
          views.push_back(self.framework().view_of(input));
        }
        return nb::borrow<Objects>(self.run(items_of(inputs), views, order, true));
      });
  nb::class_<Repeats>(module, "Repeats")
      .def(nb::init<>())
      .def("run", &Repeats::run)
      .def("remember", &Repeats::remember, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace cubind::python
