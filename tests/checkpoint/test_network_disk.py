"""Saving to disks that refuse chmod or fsync, and to disks that fail."""

import errno
import os
import stat

import numpy as np
import pytest

import tlx_optim


@pytest.fixture
def path(tmp_path):
    tlx_optim.save(tmp_path / "run.safetensors", None, [np.zeros(2)])
    return tmp_path / "run.safetensors"


def saved(path):
    weight = np.full(2, np.nan)
    tlx_optim.load(path, None, [weight])
    return weight.tolist()


def fail(monkeypatch, call, code):
    """Make one call fail: "chmod", "rmdir", "fsync file", "fsync folder" or "open folder"."""
    name, _, kind = call.partition(" ")
    real = getattr(os, name)

    def failing(target, *args, **options):
        if kind:
            is_folder = os.path.exists(target) and stat.S_ISDIR(os.stat(target).st_mode)
            if is_folder != (kind == "folder") or "partial" in str(target):
                return real(target, *args, **options)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, name, failing)


@pytest.mark.parametrize("call", ["chmod", "fsync file", "fsync folder"])
@pytest.mark.parametrize("code", ["EPERM", "EACCES", "EINVAL", "ENOSYS", "ENOTSUP"])
def test_a_refusal_does_not_stop_a_save(path, monkeypatch, call, code):
    fail(monkeypatch, call, getattr(errno, code))
    for target in (path, path.with_name("new.safetensors")):
        tlx_optim.save(target, None, [np.ones(2)])
        assert saved(target) == [1, 1]
    assert len(list(path.parent.iterdir())) == 2


@pytest.mark.parametrize(("call", "code"), [("open folder", errno.EACCES), ("rmdir", errno.EBUSY)])
def test_a_folder_that_cannot_be_read_or_removed_does_not_stop_a_save(
    path, monkeypatch, call, code
):
    fail(monkeypatch, call, code)
    tlx_optim.save(path, None, [np.ones(2)])
    assert saved(path) == [1, 1]


@pytest.mark.parametrize("call", ["chmod", "fsync file"])
@pytest.mark.parametrize("code", ["EIO", "ENOSPC", "EDQUOT", "EROFS"])
def test_a_real_fault_fails_and_keeps_the_old_file(path, monkeypatch, call, code):
    fail(monkeypatch, call, getattr(errno, code))
    with pytest.raises(OSError) as caught:
        tlx_optim.save(path, None, [np.ones(2)])
    assert caught.value.errno == getattr(errno, code)
    assert saved(path) == [0, 0] and list(path.parent.iterdir()) == [path]
