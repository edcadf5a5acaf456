"""Refuse a step in which a matrix rule would have to guess what a weight is."""

from collections.abc import Iterable, Sequence

from tlx_optim.interface.backend import Backend
from tlx_optim.interface.registry import models_of
from tlx_optim.ir.rule import MatrixRule, hyperparameters, rule_name
from tlx_optim.layers.viewing import is_convolution, is_named_as_table
from tlx_optim.state.record import Record
from tlx_optim.state.settings import Group, Settings
from tlx_optim.weights import is_trainable

_PASS_THE_MODEL = "Pass the model as params, or groups that tlx_optim.groups has made of it"


def refuse_unknown_weights(
    backend: Backend, settings: Settings, stepped: Sequence[Record], others: Iterable[Record]
) -> None:
    """Check the weights of a step together with the optimizer's `others`, once for each weight."""
    if all(record.is_understood for record in stepped):
        return
    records = [*stepped, *(x for x in others if is_trainable(backend, x.param))]
    unsorted = []
    for record in records:
        group = settings.groups[record.group]
        rule = group.rule
        if not isinstance(rule, MatrixRule) or rule._forced_kind() is False:
            continue
        if record.view is None:
            _check_layout(backend, rule, group, record)
        # Other rules suit any matrix, and a user's own takes a bare weight as it is stored.
        if "use_muon" in hyperparameters(rule):
            _check_kind(rule, group, record)
            if record.view is None and not (rule._forced_kind() or group.stacked):
                unsorted.append(record)
    _check_matrices_alone(unsorted)
    for record in records:
        record.is_understood = True


def _check_layout(backend: Backend, rule: MatrixRule, group: Group, record: Record) -> None:
    """A weight of Keras, Paddle or Flax may show that it belongs to a layer, with outputs last."""
    if rule._is_symmetric and (len(record.shape) < 3 or group.stacked is not None):
        return
    if models_of(backend, record.param).needs_view(record.param, record.name):
        raise ValueError(
            f"{rule_name(rule)} needs to know the layer of {_described(record)}, which is no "
            f"matrix with its outputs on the first axis. {_PASS_THE_MODEL}."
        )


def _check_kind(rule: MatrixRule, group: Group, record: Record) -> None:
    is_bare = record.view is None
    if group.stacked is not None or (record.view and record.view.is_matrix is not None):
        return
    if len(record.shape) > 2 and not (is_bare and is_convolution(record.shape)):
        give = f"{_PASS_THE_MODEL}. Or give" if is_bare else "Give"
        raise ValueError(
            f"Muon cannot tell whether {_described(record)} is one matrix, as a convolution's "
            f"kernel is, or a stack of matrices, as experts are. {give} its group stacked=0 for "
            "one matrix, stacked=1 for a stack along the first axis, or use_muon=False for AdamW."
        )
    if not (is_bare or rule._forced_kind()):
        raise ValueError(
            f"Muon cannot tell from its layer or its name whether {_described(record)} is a hidden "
            "layer's matrix. Give it a group with use_muon=True if it is, or with use_muon=False "
            "if it is a table, as an embedding is: "
            f"tlx_optim.groups(model, {{{record.name!r}: {{'use_muon': True}}}})."
        )


def _check_matrices_alone(records: Sequence[Record]) -> None:
    """Raises if there are embeddings or vectors among the weights, as in a whole model."""
    for record in records:
        if len(record.shape) > 1 and is_named_as_table(record.name or ""):
            raise ValueError(
                f"{_described(record)} seems to belong to an embedding or to the output layer, "
                f"which Muon is not meant for. {_PASS_THE_MODEL}. Or give it a group with "
                "use_muon=False, or with use_muon=True if it is a hidden layer's matrix."
            )
    matrix = next((record for record in records if len(record.shape) > 1), None)
    vector = next((record for record in records if len(record.shape) < 2), None)
    if matrix and vector:
        raise ValueError(
            "Muon was given matrices and vectors without their model, so it cannot tell whether "
            f"{_described(matrix)} is a hidden layer's matrix, an embedding or the output layer. "
            f"{_PASS_THE_MODEL}. Or make groups yourself: use_muon=True for the hidden matrices, "
            f"and use_muon=False for all else, such as {_described(vector)}. If every matrix here "
            "is a hidden one, pass use_muon=True to the optimizer."
        )


def _described(record: Record) -> str:
    return f"{record.label} of the shape {record.shape}"
