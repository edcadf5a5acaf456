"""timm's optimizers, without the rest of timm, which needs torchvision."""

import importlib
import importlib.util
import sys
import types


def timm_optimizer(name):
    if "timm_optimizers" not in sys.modules:
        package = sys.modules["timm_optimizers"] = types.ModuleType("timm_optimizers")
        (folder,) = importlib.util.find_spec("timm").submodule_search_locations
        package.__path__ = [f"{folder}/optim"]
    return getattr(importlib.import_module(f"timm_optimizers.{name.lower()}"), name)
