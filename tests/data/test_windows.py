import pickle

import numpy as np
import pytest

from zoo.data.windows import shuffle


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 17, 256, 257, 10_000])
def test_every_pass_is_a_permutation(size):
    passes = shuffle(np.arange(3 * size), size, seed=-1).reshape(3, size)
    assert (np.sort(passes) == np.arange(size)).all()


def test_passes_and_seeds_are_unrelated():
    size = 10_000
    orders = [shuffle(np.arange(2 * size), size, seed).reshape(2, size) for seed in (0, 1)]
    rows = np.vstack([np.arange(size), *orders, np.roll(orders[0][0], 1)])
    assert np.abs(np.corrcoef(rows) - np.eye(6)).max() < 0.04


def test_a_huge_corpus_needs_no_table():
    windows = shuffle(np.arange(10**13, 10**13 + 4000), 10**11, seed=0)
    assert len(set(windows)) == 4000
    assert np.histogram(windows, 4, (0, 10**11))[0] == pytest.approx([1000] * 4, rel=0.1)


def test_workers_are_not_sent_the_tokens(load, save):
    windows = load(save("a.txt", "x" * 100_000)).train_dataloader().windows
    first = windows[np.array([3])]
    assert len(sent := pickle.dumps(windows)) < 2000
    assert pickle.loads(sent)[np.array([3])]["tokens"].equal(first["tokens"])
