import errno
import fcntl
import multiprocessing
import threading

import pytest

from zoo.files import locked


def test_a_lock_keeps_others_out_until_it_is_released(tmp_path):
    path, order = tmp_path / "new/.lock", []

    def wait():
        with locked(path):
            order.append("second")

    with locked(path) as alone:
        assert alone
        (waiter := threading.Thread(target=wait)).start()
        with pytest.raises(BlockingIOError), locked(path, wait=False):
            pass
        waiter.join(0.05)
        order.append("first")
    waiter.join()
    assert order == ["first", "second"]


def test_a_forked_process_does_not_keep_the_lock(tmp_path):
    forks = multiprocessing.get_context("fork")
    meeting = forks.Barrier(2, timeout=60)
    with locked(tmp_path / ".lock"):
        (child := forks.Process(target=lambda: (meeting.wait(), meeting.wait()))).start()
        meeting.wait()
        with pytest.raises(BlockingIOError), locked(tmp_path / ".lock", wait=False):
            pass
    try:
        with locked(tmp_path / ".lock", wait=False) as alone:
            assert alone
    finally:
        meeting.wait()
        child.join()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_named_and_blocks_nobody(
    code, tmp_path, monkeypatch, caplog
):
    def flock(*_):
        raise OSError(code, "unsupported")

    monkeypatch.setattr(fcntl, "flock", flock)
    with locked(tmp_path / ".lock") as first, locked(tmp_path / ".lock", wait=False) as second:
        assert not first
        assert not second
    assert f"file system of {tmp_path} has none" in caplog.text
