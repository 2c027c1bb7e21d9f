// Recognizes an eager call that repeats an earlier one, and runs it with no Python in between.
#include <algorithm>
#include <memory>

#include "cubind/base/settings.h"
#include "cubind/dispatch/tunings.h"
#include "cubind/frontends/python/call_key.h"
#include "cubind/frontends/python/launcher_family.h"

namespace cubind::python {
namespace {

constexpr size_t kMaxRemembered = 1024;

using Objects = TupleOf<nb::any>;
using Function = nb::typed<nb::callable, nb::any(...)>;

using AnyLauncher = nb::typed<nb::object, std::variant<Launcher, LauncherFamily, Framework>>;

/// The calls of one function that came down to one launch. The GIL guards it.
class Repeats {
 public:
  /// The result of the call, or None if it is new or the framework has to see it.
  [[nodiscard]] nb::typed<nb::object, nb::any> run(const Objects& arguments, const Namespace& keywords) const {
    if (entries_.empty() || !is_current()) return nb::object(nb::none());
    CallKey key(*framework_);
    if (!key.read(arguments, keywords)) return nb::object(nb::none());
    auto found = has_any_size_ ? entries_.find(key.bytes_for_any_size()) : entries_.end();
    if (found == entries_.end()) found = entries_.find(key.bytes());
    if (found == entries_.end()) return nb::object(nb::none());
    // Another thread may drop the entry during the launch.
    const std::shared_ptr<const Entry> entry = found->second;
    const bool packs = !entry->pack.is_none();
    nb::object result = launch(*entry, key, packs);
    return packs && !result.is_none() ? entry->pack(result) : std::move(result);
  }

  /// Does nothing unless the launcher's inputs are all among the arguments. `pack` makes the result of the outputs;
  /// without one, the result is the first output. A call that needs a gradient is repeated by `differentiate`, which
  /// takes the inputs and gives a tuple of outputs; the Framework may then stand in for a launcher. With `any_size`, a
  /// family serves tensors of other sizes too.
  void remember(const Objects& arguments, const Namespace& keywords, const AnyLauncher& launcher, const Objects& inputs,
                const nb::typed<nb::object, Function>& pack, const nb::typed<nb::object, Function>& differentiate,
                bool any_size) {
    auto entry = std::make_shared<Entry>(Entry{.launcher = launcher, .pack = pack, .differentiate = differentiate});
    nb::try_cast(launcher, entry->family);
    const bool launches = !nb::isinstance<Framework>(launcher);
    const Framework& framework = !launches                  ? nb::cast<const Framework&>(launcher)
                                 : entry->family != nullptr ? entry->family->framework()
                                                            : nb::cast<const Launcher&>(launcher).framework();
    CallKey key(framework, &entry->pinned);
    if (!key.read(arguments, keywords) || (key.needs_gradient() ? differentiate.is_none() : !launches)) return;
    for (const nb::handle input : inputs) {
      entry->order.push_back(std::ranges::find(key.tensors(), input.ptr()) - key.tensors().begin());
      if (entry->order.back() == key.tensors().size()) return;
    }
    // Dropping an entry may run any Python code, so that waits until the table has changed.
    Entries dropped;
    if (entries_.size() >= kMaxRemembered || !is_current()) dropped.swap(entries_);
    settings_ = raw_settings();
    epoch_ = tuning_epoch();
    framework_ = &framework;
    any_size = any_size && entry->family != nullptr;
    has_any_size_ = has_any_size_ || any_size;
    entries_.try_emplace(std::string(any_size ? key.bytes_for_any_size() : key.bytes()), std::move(entry));
  }

  /// For the garbage collector: the rule of an op's gradient refers to the op, which holds this.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (!nb::inst_ready(self)) return 0;
    for (const auto& [key, entry] : nb::inst_ptr<Repeats>(self)->entries_) Py_VISIT(entry->differentiate.ptr());
    return 0;
  }
  static int clear(PyObject* self) {
    Entries dropped;
    dropped.swap(nb::inst_ptr<Repeats>(self)->entries_);
    return 0;
  }

 private:
  struct Entry {
    nb::object launcher;
    LauncherFamily* family = nullptr;  ///< The launcher, if it is one.
    nb::object pack;
    nb::object differentiate;
    std::vector<size_t> order;  ///< Where each of the launcher's inputs is among the call's tensors.
    std::vector<nb::object> pinned;
  };
  using Entries = BytesMap<std::shared_ptr<const Entry>>;

  /// None if a family has no launcher for these tensors.
  static nb::object launch(const Entry& entry, CallKey& key, bool as_tuple) {
    std::shared_ptr<const Launcher> member;
    if (entry.family != nullptr) {
      member = entry.family->find(key.views(), entry.order);
      if (!member) return nb::none();
    }
    if (!key.needs_gradient()) {
      const Launcher& launcher = member ? *member : *nb::inst_ptr<Launcher>(entry.launcher);
      return launcher.run(key.tensors(), key.views(), entry.order, as_tuple);
    }
    StackVector<PyObject*> inputs;
    for (const size_t at : entry.order) inputs->push_back(key.tensors()[at]);
    nb::object outputs =
        nb::steal(PyObject_Vectorcall(entry.differentiate.ptr(), inputs->data(), inputs->size(), nullptr));
    if (!outputs.is_valid()) throw nb::python_error();
    return as_tuple ? outputs : nb::object(outputs[0]);
  }

  [[nodiscard]] bool is_current() const { return epoch_ == tuning_epoch() && raw_settings_are(settings_); }

  const Framework* framework_ = nullptr;  ///< The launchers keep it alive.
  std::string settings_;                  ///< Those under which the entries were made.
  int64_t epoch_ = 0;
  bool has_any_size_ = false;
  Entries entries_;
};

/// Under the stable ABI, nanobind's loop over a tuple makes a Python iterator.
void borrow_items(const Objects& tuple, std::pmr::vector<PyObject*>& items) {
  for (Py_ssize_t at = 0; at < Py_SIZE(tuple.ptr()); ++at) items.push_back(PyTuple_GetItem(tuple.ptr(), at));
}

/// A tuple of tensors, which are a launcher's inputs in their order, and their views.
struct InOrder {
  StackVector<PyObject*> tensors;
  StackVector<DLTensor> views;
  StackVector<size_t> order;

  InOrder(const Framework& framework, const Objects& inputs) {
    borrow_items(inputs, *tensors);
    for (PyObject* tensor : *tensors) {
      order->push_back(views->size());
      views->push_back(framework.view_of(tensor));
    }
  }

  Objects run(const Launcher& launcher) { return nb::borrow<Objects>(launcher.run(*tensors, *views, *order, true)); }
};

Framework make_framework(nb::handle exchange_api, std::vector<nb::object> plain_types,
                         nb::typed<nb::dict, nb::type_object, nb::any> containers, nb::object is_grad_enabled,
                         std::vector<nb::object> watchers, Namespace forward_mode, nb::object is_lazy, nb::object copy,
                         nb::object note_written) {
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
          std::move(copy),
          std::move(note_written)};
}

}  // namespace

void bind_eager(nb::module_& module) {
  nb::class_<Framework>(module, "Framework")
      .def_static("make", make_framework)
      .def("is_unwatched", [](const Framework& self, const Objects& tensors) {
        StackVector<PyObject*> items;
        borrow_items(tensors, *items);
        std::vector<DLTensor> views(items->size());
        return self.read(*items, views) == Interest::kNone;
      });
  nb::class_<Allocator>(module, "Allocator").def(nb::init<Function, Function, Function>());
  nb::class_<Launcher>(module, "Launcher")
      .def(nb::init<nb::typed<nb::object, Framework>, Unconverted<std::variant<Plan, Call, EmulatedPlan>>, int,
                    Iterable<Spec>, Iterable<Spec>, std::vector<int64_t>, Allocator, bool>())
      .def("run",
           [](const Launcher& self, const Objects& inputs) { return InOrder(self.framework(), inputs).run(self); });
  nb::class_<LauncherFamily>(module, "LauncherFamily")
      .def(nb::init<nb::typed<nb::object, Framework>, Call, PlanSettings, int, std::optional<Emulation>, bool,
                    Allocator>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def_prop_ro("plans_made", &LauncherFamily::plans_made)
      .def("run", [](LauncherFamily& self, const Objects& inputs) -> std::optional<Objects> {
        InOrder given(self.framework(), inputs);
        const auto launcher = self.find(*given.views, *given.order);
        if (!launcher) return std::nullopt;
        return given.run(*launcher);
      });
  static const std::array<PyType_Slot, 3> slots = {{{Py_tp_traverse, reinterpret_cast<void*>(Repeats::traverse)},
                                                    {Py_tp_clear, reinterpret_cast<void*>(Repeats::clear)},
                                                    {}}};
  nb::class_<Repeats>(module, "Repeats", nb::type_slots(slots.data()))
      .def(nb::init<>())
      .def("run", &Repeats::run)
      .def("remember", &Repeats::remember, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg().none(), nb::arg());
}

}  // namespace cubind::python
