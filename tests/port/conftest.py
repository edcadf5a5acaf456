"""Fixtures that the porting tests share. A test file may define its own `port` instead."""

import importlib

import pytest

import tlx_optim


@pytest.fixture
def keras():
    return importlib.import_module("keras")


@pytest.fixture
def paddle():
    return importlib.import_module("paddle")


@pytest.fixture
def port(tmp_path):
    def save_and_load(source, target, /, on_save=None, **options):
        tlx_optim.save(tmp_path / "f", None, source, layouts=on_save)
        return tlx_optim.load(tmp_path / "f", None, target, **options)

    return save_and_load


@pytest.fixture
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
