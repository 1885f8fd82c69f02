// A backend that does nothing: the least that a call through torch.distributed can cost.
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

namespace {

class FinishedWork final : public c10d::Work {
 public:
  FinishedWork() { finish(); }
};

class IdleBackend final : public c10d::Backend {
 public:
  using c10d::Backend::Backend;

  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& /*tensors*/,
                                           const c10d::AllreduceOptions& /*options*/) override {
    return c10::make_intrusive<FinishedWork>();
  }
};

void install(const c10::intrusive_ptr<c10d::ProcessGroup>& group) {
  group->setBackend(c10::DeviceType::CPU, c10d::ProcessGroup::BackendType::CUSTOM,
                    c10::make_intrusive<IdleBackend>(group->getRank(), group->getSize()));
}

}  // namespace

TORCH_LIBRARY(idle_backend, library) { library.def("install", install); }
