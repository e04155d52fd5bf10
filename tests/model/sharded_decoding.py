"""Each process of a torchrun launch decodes with its shard, and compares with the whole model."""

import weakref

import torch

from tests.helpers import random_model, random_tokens
from zoo import attention
from zoo.model import Cache, tensor_parallel

torch.distributed.init_process_group("gloo")
torch.manual_seed(torch.distributed.get_rank())
tokens = random_tokens(2, 11)
for name in sorted(set(attention.names()) - {"eg_mla"}):
    for routing in (None, {"block_size": 4, "top_k": 2}):
        model = random_model(name, routing=routing)
        want = model(tokens)
        cache = Cache(tensor_parallel(model), 2, 11)
        got = torch.cat(
            [model.extend(part, cache) for part in tokens.split([9, 1, 1], dim=1)], dim=1
        )
        torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-5)
        if torch.distributed.get_rank() == 0:
            print(name, "agrees", flush=True)
drawn = [None] * torch.distributed.get_world_size()
torch.distributed.all_gather_object(drawn, model.generate([[1]], 8))
assert all(each == drawn[0] for each in drawn)
group = weakref.ref(torch.distributed.group.WORLD)
torch.distributed.destroy_process_group()
assert group() is None
