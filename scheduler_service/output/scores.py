"""Turns a classification head's logits into the scores that a client gets."""

import numpy as np

from octavo_api.v1 import pooling_pb2 as pb
from octavo_api.wire.columns import pack_floats, unpack_floats
from octavo_api.wire.scoring import default_activation, numbered_labels
from scheduler_service.adapter import Adapter


def labelled_scores(
    logits: bytes, config: pb.PoolingConfig, adapter: Adapter | None, is_raw: bool
) -> tuple[bytes, list[str]]:
    """Returns the packed scores of one or more inputs, and the names of the labels.

    peft saves no names or activation. As in transformers, an adapter's head has the model's if it
    has as many labels.
    """
    labels, activation = config.labels[:], config.activation
    if adapter and adapter.num_labels not in (0, len(labels)):
        labels = numbered_labels(adapter.num_labels)
        activation = default_activation(adapter.num_labels)
    if is_raw or activation == pb.SCORE_ACTIVATION_UNSPECIFIED:
        return logits, labels
    x = unpack_floats(logits).reshape(-1, len(labels)).astype(np.float64)
    if activation == pb.SCORE_ACTIVATION_TANH:
        return pack_floats(np.tanh(x)), labels
    is_sigmoid = activation == pb.SCORE_ACTIVATION_SIGMOID
    log_total = np.logaddexp(x, 0) if is_sigmoid else np.logaddexp.reduce(x, 1, keepdims=True)
    return pack_floats(np.exp(x - log_total)), labels
