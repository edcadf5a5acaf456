"""The accelerators that each framework can see, for `tlx-optim doctor`."""

from __future__ import annotations


def accelerators(backend: str) -> list[str]:
    lister = _LISTERS.get(backend)
    return lister() if lister else []


def _torch() -> list[str]:
    import torch

    cuda = range(torch.cuda.device_count())
    found = [f"cuda:{index} ({torch.cuda.get_device_name(index)})" for index in cuda]
    return found + ["mps"] * torch.backends.mps.is_available()


def _tensorflow() -> list[str]:
    import tensorflow as tf

    devices = [d for d in tf.config.list_physical_devices() if d.device_type != "CPU"]
    return [device.name.removeprefix("/physical_device:").lower() for device in devices]


def _paddle() -> list[str]:
    import paddle

    return [f"gpu:{index}" for index in range(paddle.device.cuda.device_count())]


def _mindspore() -> list[str]:
    import mindspore

    target = mindspore.get_context("device_target").lower()
    return [] if target == "cpu" else [target]


_LISTERS = {"torch": _torch, "tensorflow": _tensorflow, "paddle": _paddle, "mindspore": _mindspore}
