// MLX's distributed layer. Each call blocks until its data has moved, and may block for ever.
#include "mlx/distributed/distributed.h"

#include <unistd.h>

#include <string>

#include "bridge.h"
#include "mlx/distributed/ops.h"

namespace lorafuse {

std::unique_ptr<Group> join(rust::Str backend) {
  return std::make_unique<Group>(mx::distributed::init(true, std::string(backend)));
}

int32_t group_rank(const Group& group) { return group.rank(); }

int32_t group_size(const Group& group) { return group.size(); }

Owned all_gather(const Group& group, const Array& a) {
  return evaluate(mx::distributed::all_gather(a, group, stream(false)), false);
}

void send(const Group& group, const Array& a, int32_t to) {
  Array sent = mx::distributed::send(a, to, group, stream(false));
  compute(sent);
}

Owned recv_like(const Group& group, const Array& a, int32_t from) {
  return evaluate(mx::distributed::recv_like(a, from, group, stream(false)), false);
}

void exit_now(int32_t code) { _exit(code); }

}  // namespace lorafuse
