import pytest
import torch

from tests.helpers import DESIGNS, ROOT, UNSPLIT, every_design, python, random_model
from tests.training.test_distributed import free_port, torchrun
from zoo import ZooError
from zoo.model import Architecture, Cache, parallel
from zoo.model.checking import checks
from zoo.model.checking.subject import Declined, Subject
from zoo.model.measuring.cost import cache_per_device


@every_design
def test_shards_sum_to_the_whole(name, routing):
    model = random_model(name, output_gate=True, routing=routing, n_layers=1)
    subject = Subject(model.architecture, torch.device("cpu"), 0)
    with subject.conditions("shards"):
        if name in UNSPLIT:
            with pytest.raises(Declined, match="cannot be split over ranks"):
                checks.shards(subject)
        else:
            assert checks.shards(subject, (2, 4, 8)) == "2 and 4 and 8 shards sum to the whole"


@pytest.mark.parametrize(
    ("name", "args", "published"),
    [
        ("gqa", {"kv_heads": 8}, [16, 8, 4, 2]),
        ("mla", {}, [4.5] * 4),
        ("gla2", {}, [4.5, 2.5, 2.5, 2.5]),
        ("mlra4", {}, [4.5, 2.5, 1.5, 1.5]),
    ],
)
def test_the_papers_cache_per_device(name, args, published):
    """In units of the head's width, with 64 query heads (arXiv 2603.02188)."""
    for ranks, widths in zip([1, 2, 4, 8], published, strict=True):
        model = random_model(name, attention_args=args, n_heads=64, n_layers=1)
        assert cache_per_device(model.architecture, ranks) == widths * 8
        parallel.shard(model, ranks - 1, ranks)
        assert Cache(model, 1, 10).nbytes == 10 * widths * 8 * 4


@pytest.mark.parametrize(
    ("name", "heads", "ranks"), [("mha", 8, 3), ("gqa", 12, 2), ("mlra4", 8, 3)]
)
def test_a_degree_that_does_not_divide_is_refused(name, heads, ranks):
    with pytest.raises(ZooError, match="parallel degree"):
        parallel.shard(random_model(name, n_heads=heads), 0, ranks)
    assert cache_per_device(Architecture(name, d_model=96, n_heads=heads), ranks) is None


def test_processes_give_the_single_processs_logits():
    launch = torchrun("--nproc-per-node=2", f"--master-port={free_port()}")
    done = python(*launch, "-m", "tests.model.sharded_decoding", cwd=ROOT, timeout=200)
    assert done.stdout.count("agrees") == sum(name not in UNSPLIT for name, _ in DESIGNS.values())
    assert "mla cannot split its cache" in done.stderr
    assert "mlra4 cannot" not in done.stderr
