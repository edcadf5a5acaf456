"""A tiny random model of transformers, and keras-hub's model of the same architecture."""

import copy
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import tlx_optim

#: The seed of the probe's batch, and that of a batch which the probe never sees.
PROBED, UNSEEN = 0, 1
#: Outputs agree if they differ by at most this share of the largest value.
LIMIT = 1e-4


@dataclass(frozen=True)
class Task:
    """How to run both models. Each function returns a tuple of tensors in the same order."""

    batch: Callable  # From a NumPy generator to a dict of arrays.
    source: Callable  # From the model and the batch's arrays, by name.
    target: Callable


@dataclass(frozen=True)
class Architecture:
    """The description of a `Pair`. Calling it builds one."""

    folder: str  # In keras_hub.src.models.
    source: str  # The class in transformers.
    config: dict
    task: Task
    #: Builds the backbone from `keras_hub`. None if there is a converter.
    backbone: Callable | None = None
    #: Arguments of `from_preset` for settings that the converter does not read.
    preset: dict = field(default_factory=dict)
    #: The converters read the hub's files, whose keys are not all what transformers writes today.
    hub_config: Callable = dict
    hub_key: Callable = str
    #: Arguments of `save_pretrained`.
    saving: dict = field(default_factory=dict)
    #: Patterns for `skip=`, each a part that one side lacks.
    skip: tuple = ()
    allow: tuple = ()
    #: Those in which both models run on a CPU, and are the same model.
    dtypes: tuple = ("float32", "bfloat16")
    #: Whether a weight of the backbone is a sum, which bfloat16 cannot hold exactly.
    has_sums: bool = False
    #: Why `load` refuses the pair, although the two can agree.
    refused: str = ""
    #: What a reader of the table should know, such as a part that is left out.
    remark: str = ""

    def __call__(self, dtype="float32"):
        return Pair(self, dtype)


class Pair:
    """`source` has random weights, and `target` is freshly initialised.

    pair = PAIRS["gemma"](dtype="float32")
    print(pair.port(), pair.passes, pair.error())
    """

    def __init__(self, architecture, dtype):
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.architecture, self.dtype, self.passes = architecture, dtype, 0
        self.limit = 2e-2 if architecture.has_sums and dtype == "bfloat16" else LIMIT
        self._temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self._temporary.name, "pretrained")
        self.path = Path(self._temporary.name, "probed.safetensors")
        self._class = getattr(transformers, architecture.source)
        torch.manual_seed(0)
        model = self._class(self._class.config_class(**copy.deepcopy(architecture.config)))
        # The file is float32 for keras-hub's converters, with values that `dtype` holds exactly.
        _randomise(model, getattr(torch, dtype))
        model.save_pretrained(self.folder, **architecture.saving)
        self.source, self.target = self.new_source(dtype), self.new_target(dtype)

    def new_source(self, dtype):
        # Some models leave out a soft cap or a sink under torch's fused attention.
        options = {"dtype": getattr(torch, dtype), "attn_implementation": "eager"}
        return self._class.from_pretrained(self.folder, **options).eval()

    def new_target(self, dtype, converted=False):
        """Returns a new backbone: freshly initialised, or as keras-hub's converter fills it."""
        import keras
        import keras_hub

        keras.utils.set_random_seed(0)
        # Some backbones do not pass `dtype=` on to their layers.
        policy = keras.config.dtype_policy()
        keras.config.set_dtype_policy(dtype)
        try:
            if self.architecture.backbone and not converted:
                return self.architecture.backbone(keras_hub)
            options = {"load_weights": converted, "dtype": dtype} | self.architecture.preset
            return keras_hub.models.Backbone.from_preset(str(self._as_on_the_hub()), **options)
        finally:
            keras.config.set_dtype_policy(policy)

    def source_probe(self, seed=PROBED, model=None):
        model = self.source if model is None else model
        batch = {name: torch.tensor(x) for name, x in self._batch(seed).items()}
        batch = {k: x.to(model.dtype) if x.is_floating_point() else x for k, x in batch.items()}
        return lambda: self.architecture.task.source(model, **batch)

    def target_probe(self, seed=PROBED, model=None):
        model, batch = self.target if model is None else model, self._batch(seed)

        def probe():
            self.passes += 1
            return self.architecture.task.target(model, **batch)

        return probe

    def save(self):
        tlx_optim.save(self.path, None, self.source, probe=self.source_probe())

    def port(self):
        """Ports `source` into `target`, counts the `passes` of `target`, and returns the report."""
        if not self.path.exists():
            self.save()
        self.passes = 0
        skip, allow = list(self.architecture.skip), list(self.architecture.allow)
        return tlx_optim.load(
            self.path, None, self.target, probe=self.target_probe(), skip=skip, allow=allow
        )

    def error(self, target=None):
        """Returns how far a backbone's output is from the source's, in float32 on a new batch."""
        source, target = self.source, self.target if target is None else target
        if self.dtype != "float32":
            source, target = self.new_source("float32"), self.in_float32(target)
        passes = self.passes
        error = difference(self.source_probe(UNSEEN, source)(), self.target_probe(UNSEEN, target)())
        self.passes = passes
        return error

    def in_float32(self, target):
        wide = self.new_target("float32")
        wide.set_weights(target.get_weights())
        return wide

    def _as_on_the_hub(self):
        """Returns a copy of `folder` with the keys that keras-hub's converter expects."""
        folder = self.folder.with_name("hub")
        if not folder.exists():
            folder.mkdir()
            config = json.loads((self.folder / "config.json").read_text())
            (folder / "config.json").write_text(json.dumps(self.architecture.hub_config(config)))
            tensors = load_file(self.folder / "model.safetensors")
            renamed = {self.architecture.hub_key(key): x for key, x in tensors.items()}
            renamed.pop("", None)  # What the converter's model lacks.
            save_file(renamed, folder / "model.safetensors")
        return folder

    def _batch(self, seed):
        batch = self.architecture.task.batch(np.random.default_rng(seed))
        # Both sides then see the same values, whichever of them rounds its input to bfloat16.
        return {
            name: torch.tensor(x).bfloat16().float().numpy() if x.dtype.kind == "f" else x
            for name, x in batch.items()
        }


def difference(expected, got):
    """Returns the largest difference of two tuples of tensors, as a share of the largest value."""
    errors = []
    for a, b in zip(map(as_array, expected), map(as_array, got), strict=True):
        if a.shape != b.shape:
            raise ValueError(f"The outputs have the shapes {a.shape} and {b.shape}.")
        errors.append(np.abs(a - b).max() / max(np.abs(a).max(), 1e-30))
    return float(np.max(errors, initial=0))


def as_array(tensor):
    if isinstance(tensor, torch.Tensor):
        return tensor.detach().double().numpy()
    return np.asarray(tensor).astype("float64")


def _randomise(model, dtype):
    """Fresh norms, biases and layer scales are all alike or tiny, which would hide a mistake."""
    learned = ("running_mean", "running_var", "scalar", "correction_bias", "expert_bias")
    buffers = {name: x for name, x in model.named_buffers() if name.endswith(learned)}
    for name, parameter in (dict(model.named_parameters()) | buffers).items():
        value = parameter.data
        if value.ndim > 1:
            inputs = value.shape[-1] if "experts" in name else value[0].numel()
            value.normal_(std=inputs**-0.5)
        elif "bias" in name.rpartition(".")[2] or not value.any():
            value.uniform_(-0.3, 0.3)
        else:
            value.uniform_(0.5, 1.5)
        value.copy_(value.to(dtype))
