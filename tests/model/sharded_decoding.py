"""Each process of a torchrun launch decodes with its shard, and compares with the whole model."""

import weakref

import pytest
import torch

import zoo
from tests.helpers import DESIGNS, UNSPLIT, random_model, random_tokens
from zoo.model import Cache, tensor_parallel

torch.distributed.init_process_group("gloo")
torch.manual_seed(torch.distributed.get_rank())
tokens = random_tokens(2, 11)
for name, routing in DESIGNS.values():
    if name not in UNSPLIT:
        model = random_model(name, routing=routing)
        want = model(tokens)
        cache = Cache(tensor_parallel(model), 2, 11)
        got = torch.cat(
            [model.extend(part, cache) for part in tokens.split([9, 1, 1], dim=1)], dim=1
        )
        torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-5)
        if torch.distributed.get_rank() == 0:
            print(name, "agrees", flush=True)


class Wrong(zoo.attention.GQA):
    def shard(self, rank, ranks):
        return super().shard(0, ranks)


zoo.register("wrong", Wrong)
with pytest.raises(zoo.ZooError, match="has a `shard` that changes its result"):
    tensor_parallel(random_model("wrong", n_layers=1))
drawn = [None] * torch.distributed.get_world_size()
torch.distributed.all_gather_object(drawn, model.generate([[1]], 8))
assert all(each == drawn[0] for each in drawn)
group = weakref.ref(torch.distributed.group.WORLD)
torch.distributed.destroy_process_group()
assert group() is None
