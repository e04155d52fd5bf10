import os
import subprocess
import sys
from pathlib import Path

from tests.helpers import python
from tests.training.test_distributed import allocation, fit, free_port


def enter(monkeypatch, *args):
    for name, value in allocation(*args).items():
        monkeypatch.setenv(name, value)


def test_sruns_tasks_are_the_ranks(lab):
    command, port = [sys.executable, "-m", "zoo", *fit("run")], {"MASTER_PORT": str(free_port())}
    tasks = [subprocess.Popen(command, env=os.environ | allocation(2, n) | port) for n in (0, 1)]
    assert [task.wait(200) for task in tasks] == [0, 0]
    assert lab.record("run")["devices"] == 2
    assert not lab.logs("run", 1).exists()


def test_a_batch_script_runs_on_one_device_in_an_allocation_of_several(lab, monkeypatch):
    enter(monkeypatch, 4)
    monkeypatch.delenv("SLURM_NTASKS_PER_NODE")
    lab.fit("run")
    assert lab.record("run")["devices"] == 1


def test_a_local_sweep_ignores_the_allocation(lab):
    Path("s.yaml").write_text("base: small.yaml\narms: [gqa]\nseeds: 1")
    python("-m", "zoo", "sweep", "s.yaml", env=os.environ | allocation(4, 3), timeout=200)
    assert lab.record("s/gqa/seed-0")["devices"] == 1
    assert lab.curve("s/gqa/seed-0", "val/loss")


def test_what_cannot_be_done_as_asked_is_refused(lab, monkeypatch):
    enter(monkeypatch, 4)
    assert "srun --nodes=2" in lab.error(*fit("run", "--trainer.num_nodes=2"))
    enter(monkeypatch, 4, 0)
    assert "Slurm started 4 of this command" in lab.error(*fit("run", "--trainer.devices=1"))


STOCK = """
import pytest, zoo, lightning as L
with pytest.raises(zoo.ZooError, match="asks for 2 devices"):
    L.Trainer(accelerator="cpu", devices=2).fit(zoo.LanguageModel(), zoo.TextData("text.txt"))
"""


def test_a_stock_trainer_does_not_quietly_use_fewer_devices(lab):
    variables = allocation(1) | {"MASTER_PORT": str(free_port())}
    del variables["SLURM_NTASKS_PER_NODE"]
    python("-c", STOCK, env=os.environ | variables, timeout=200)
