"""Work out from a model's layers what each weight is: a hidden matrix, a stack, or neither.

A known layer says that by its type. For a tensor that a layer of the user's holds directly, the
evidence is its shape and the words in its name. Where those do not tell, its view says so, and a
rule that needs to know refuses the weight.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tlx_optim.layers.description import ModelTensor
from tlx_optim.layers.layer_settings import Layer
from tlx_optim.layers.layout import Layout, Sizes
from tlx_optim.layers.roles import SCALING, dotted, einsum_terms
from tlx_optim.layers.view import View

_BIAS_ROLES = ("bias", "input_bias", "hidden_bias", "appended")
#: No convolution in use has a wider window, and no stacked matrix in use is as small.
_WIDEST_WINDOW = 32
#: An output layer may round the vocabulary up to a multiple of one of these.
_PADDINGS = (8, 16, 32, 64, 128, 256)


def _any_of(words: str) -> re.Pattern[str]:
    """Returns a pattern that finds one of these words in what `_words` returns."""
    return re.compile(rf"\b({'|'.join(words.split())})\b")


_EMBEDDING = _any_of(r"emb \w*embed\w* wte")
#: An output layer that is named like a table. Its rows may be the model's width.
_BACK_TO_WORDS = _any_of(r"reversed? unembed\w*")
_POSITIONS = _any_of(r"pos posi\w+ posemb pe wpe ape rel relative rpb type segment")
#: Learned vectors and tables of them, and what scales or shifts element by element.
_NO_MATRIX = _any_of(
    r"tables? tokens? cls latents? queries prompts? prefix code\w+ anchors? registers? prototypes? "
    r"memory slots? bias(es)? scales? gain gamma beta alpha log \w*norm ln shift"
)
_PROJECTION = _any_of(r"proj\w* kernel linear dense fc lora")
_MATRIX = _any_of(r"weights? matri\w+ gate router experts? up down ^w[qkvoi]? ^[qkvo]")
_EXPERTS = _any_of(r"experts? moe switch")
_CONVOLUTION = _any_of(r"conv\w*")
_INPUTS_FIRST = _any_of("kernel")
#: Words in the name of an output layer over a vocabulary, from the surest to the least sure.
_LM_HEAD = re.compile(r"\b(lm heads?|unembed\w*|to logits)$")
_HEAD = re.compile(r"\b(heads?|logits)$")
_OUTPUT = _any_of(r"out output decoder generator classifier vocab\w* predictions?")


class ModelFacts(NamedTuple):
    """What a framework tells about one model."""

    #: Every layer, by its dotted name.
    layers: Mapping[str, Layer]
    #: Whether the framework's dense layers hold their matrices as (in, out).
    has_inputs_first: bool
    #: The names of the output layers over a vocabulary, if the model declares them.
    heads: Collection[str] = ()
    #: The equation of each layer that is an einsum of its input and its kernel.
    equations: Mapping[str, str] = {}


def views_of(
    weights: Sequence[ModelTensor], shapes: Mapping[str, Sizes], facts: ModelFacts
) -> dict[str, View]:
    """Returns the view of each weight, by its name."""
    views: dict[str, View] = {}
    held: dict[str, dict[str, Sizes]] = defaultdict(dict)
    for item in weights:
        if item.kind or item.parts:
            views[item.name] = _of_known_layer(item, shapes[item.name])
        else:
            holder, own = _holder_of(item.name, facts.layers)
            held[holder][own] = shapes[item.name]
    for holder, tensors in held.items():
        for own, view in _of_unknown_layer(holder, tensors, facts).items():
            views[dotted(holder, own)] = view
    for name in _in_output_layers(weights, views, facts):
        views[name] = views[name]._replace(is_matrix=False)
    return views


def is_convolution(shape: Sizes) -> bool:
    """Whether a shape is (out, in, height, width) or the like. Three axes could be a stack too."""
    return len(shape) > 3 and max(shape[2:]) <= _WIDEST_WINDOW


def is_named_as_table(name: str) -> bool:
    """Whether a weight's name shows that it belongs to an embedding or to the output layer."""
    parts = list(map(_words, name.split(".")))
    return any(_EMBEDDING.search(part) or _LM_HEAD.search(part) for part in parts)


def _words(name: str) -> str:
    """Returns the words of a name, in lower case: "loraA_weight.0" has "lora a weight"."""
    name = name.replace("MoE", "Moe").replace("LoRA", "Lora")
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def _kind(item: ModelTensor) -> str | None:
    return item.owner.description.kind if item.parts else item.kind


def _of_known_layer(item: ModelTensor, shape: Sizes) -> View:
    roles = item.parts or [item.role]
    is_matrix = _kind(item) not in ("embedding", *SCALING) and roles[0].name not in _BIAS_ROLES
    view = View.whole(shape, roles[0].layout.resolve(shape, item.name))
    return view._replace(is_matrix=is_matrix and view.is_matrix).split(len(roles))


def _holder_of(name: str, layers: Mapping[str, Layer]) -> tuple[str, str]:
    """Returns the nearest layer that is no mere list or dict, and the tensor's name in that."""
    holder = name
    while holder:
        holder = holder.rpartition(".")[0]
        if holder in layers and not type(layers[holder]).__name__.endswith(("List", "Dict")):
            break
    return holder, name.removeprefix(holder).removeprefix(".")


def _of_unknown_layer(
    holder: str, shapes: Mapping[str, Sizes], facts: ModelFacts
) -> dict[str, View]:
    views = {own: _by_name(holder, own, shapes, facts) for own in shapes}
    # The biases of stacked experts are a stack too.
    for stack in {view.stack for view in views.values() if view.stack}:
        for own, view in views.items():
            shape, axes = shapes[own], len(stack)
            is_bias = len(shape) == axes + 1 and _words(own).split()[:1] == ["b"]
            if (view.is_matrix is False or is_bias) and len(shape) > axes and shape[:axes] == stack:
                views[own] = view._replace(is_matrix=False).stacked(axes)
    return views


def _by_name(holder: str, own: str, shapes: Mapping[str, Sizes], facts: ModelFacts) -> View:
    """Returns the view of the tensor `own`, in a layer whose type does not say what it is."""
    layer, shape, words = facts.layers.get(holder), shapes[own], _words(own)
    stored, class_words = View.bare(shape), _words(type(layer).__name__)
    is_named_matrix = bool(_MATRIX.search(words) or _PROJECTION.search(words))
    if _is_no_matrix(words, class_words) or len(shape) < 2:
        return stored._replace(is_matrix=False)
    if holder in facts.equations and is_named_matrix:
        return _of_einsum(facts.equations[holder], shape)
    context = f"{class_words} {_words(holder.rpartition('.')[2])} {words}"
    if len(shape) == 3 and _EXPERTS.search(context) and not _CONVOLUTION.search(class_words):
        member = View.bare(shape[1:])
        if _experts_have_inputs_first(layer, shapes, facts):
            member = _outputs_last(shape[1:])
        return member.within_stack(shape, [0])
    # A vector with axes to broadcast along, or a table with one for the batch.
    if sum(size > 1 for size in shape) < 2 or (len(shape) > 2 and shape[0] == 1):
        return stored._replace(is_matrix=False)
    is_known = len(shape) == 2 or _CONVOLUTION.search(class_words) or is_convolution(shape)
    if not (is_named_matrix and is_known):
        return stored._replace(is_matrix=None)
    # Some layers keep their experts one below the other in a matrix.
    count = getattr(layer, "moe_num_experts", getattr(layer, "num_experts", None))
    if "expert" in class_words and isinstance(count, int) and shape[0] > count:
        return stored._replace(is_matrix=None) if shape[0] % count else stored.split(count)
    is_dense = len(shape) == 2 and ("lora" in words or class_words == "linear")
    if _INPUTS_FIRST.search(words) or (is_dense and facts.has_inputs_first):
        return _outputs_last(shape)
    return stored


def _is_no_matrix(words: str, class_words: str) -> bool:
    # The name "weight" tells nothing, so the name of the layer's class is used.
    words = class_words if words in ("weight", "weights") else words
    if _EMBEDDING.search(words) or _NO_MATRIX.search(words):
        return True
    is_learned_input = _POSITIONS.search(words) or words.endswith("query")
    return bool(is_learned_input) and not _PROJECTION.search(words)


def _outputs_last(shape: Sizes) -> View:
    """Returns the view of a dense kernel (in, out), or a convolution's (*window, in, out)."""
    last = len(shape) - 1
    return View.whole(shape, Layout((last, last - 1, *range(last - 1))))


def _experts_have_inputs_first(
    layer: Layer, shapes: Mapping[str, Sizes], facts: ModelFacts
) -> bool:
    if isinstance(getattr(layer, "is_transposed", None), bool):  # As in transformers.
        return bool(layer.is_transposed)
    # A fused gate and up projection has twice as many outputs as the down projection has inputs.
    matrices = [shape[1:] for shape in shapes.values() if len(shape) == 3]
    fused, down = (
        next((shape[1:] for own, shape in shapes.items() if word in own and len(shape) == 3), None)
        for word in ("gate", "down")
    )
    if len(matrices) == 2 and fused and down:
        if fused == (down[1], 2 * down[0]):
            return True
        if fused == (2 * down[1], down[0]):
            return False
    return facts.has_inputs_first


def _of_einsum(equation: str, shape: Sizes) -> View:
    """An axis that the input, the kernel and the result all have is that of a stack."""
    given, kernel, result = einsum_terms(equation)
    if len(kernel) != len(shape):
        return View.bare(shape)._replace(is_matrix=None)
    stack = [axis for axis, letter in enumerate(kernel) if letter in given and letter in result]
    own = [axis for axis in range(len(shape)) if axis not in stack]
    made = [place for place, axis in enumerate(own) if kernel[axis] not in given]
    summed = [place for place in range(len(own)) if place not in made]
    if not (made and summed):  # It only scales its input.
        return View.bare(shape)._replace(is_matrix=False)
    member = tuple(shape[axis] for axis in own)
    layout = Layout((*made, *summed), (math.prod(member[place] for place in made), -1))
    return View.whole(member, layout).within_stack(shape, stack)


def _in_output_layers(
    weights: Sequence[ModelTensor], views: Mapping[str, View], facts: ModelFacts
) -> list[str]:
    """Returns the weights of the output layers over a vocabulary, and of their adapters."""
    tables = [x for x in weights if _is_vocabulary(x, views[x.name])]
    dense = [
        x for x in weights if views[x.name].is_matrix and _kind(x) in ("dense", None)
        if len(views[x.name].shape) == 2
    ]  # fmt: skip
    inputs = {views[x.name].shape[1] for x in dense}
    outputs = Counter(views[x.name].shape[0] for x in dense)

    def is_head(item: ModelTensor) -> bool:
        path, size = item.name.split(".")[:-1], views[item.name].shape[0]
        if any(_LM_HEAD.search(_words(part)) for part in path) and not facts.heads:
            return True
        own = _words(next((part for part in reversed(path) if not part.isdigit()), item.name))
        is_in_block = any(part.isdigit() for part in path[:-1])
        keeps_width = size == views[item.name].shape[1]
        has_room = any(views[table.name].shape[0] <= size for table in tables)
        if has_room and _HEAD.search(own) and not (is_in_block or keeps_width):
            return True
        if facts.heads:
            return False
        # Hidden layers of that size would come several times, or feed another.
        is_alone = outputs[size] == 1 and size not in inputs
        is_named = _OUTPUT.search(own) and not is_in_block
        for table in tables:
            rows, is_outermost = views[table.name].shape[0], len(path) <= table.name.count(".")
            if size == rows and (item is dense[-1] or (is_alone and (is_outermost or is_named))):
                return True
            is_padded = any(size == math.ceil(rows / step) * step for step in _PADDINGS)
            if is_padded and is_alone and is_named:
                return True
        return False

    prefixes = tuple(f"{name}." for name in facts.heads)
    declared = [x.name for x in weights if any(path.startswith(prefixes) for path in x.paths)]
    return declared + [item.name for item in dense if is_head(item)]


def _is_vocabulary(item: ModelTensor, view: View) -> bool:
    own = _words(" ".join(item.name.split(".")[-2:]))
    is_table = _kind(item) == "embedding" or (_kind(item) is None and _EMBEDDING.search(own))
    is_other = _POSITIONS.search(own) or (_kind(item) is None and _BACK_TO_WORDS.search(own))
    return bool(is_table) and len(view.shape) == 2 and not is_other
