"""One of two ranks, each of which has the other double its tensors."""

import importlib
import sys

# By name, so that the type checker says the same whether or not PyTorch is installed.
torch, rpc = map(importlib.import_module, ["torch", "torch.distributed.rpc"])

rank = int(sys.argv[1])
options = rpc.TensorPipeRpcBackendOptions(_transports=["ibv"], _channels=["basic"])
rpc.init_rpc(f"rank{rank}", rank=rank, world_size=2, rpc_backend_options=options)
for size in [1, 1000] + 5 * [1 << 20]:
    tensor = torch.rand(size)
    assert torch.equal(rpc.rpc_sync(f"rank{1 - rank}", torch.mul, args=(tensor, 2)), tensor * 2)
rpc.shutdown()
