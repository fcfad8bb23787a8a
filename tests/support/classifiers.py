"""Tiny random models with a classification head, and transformers' logits for them."""

import torch
from transformers import AutoModelForSequenceClassification as Classifier

from tests.support.checkpoints import tiny_model
from tests.support.encoders import TINY, tiny_encoder_model


def tiny_classifier(kind, **overrides):
    if kind in TINY:
        return tiny_encoder_model(kind, loader=Classifier, **overrides)
    causal = tiny_model(kind, **overrides)
    model = Classifier.from_config(causal.config).eval()
    model.base_model.load_state_dict(causal.base_model.state_dict())
    model.score.weight.data.normal_(0, 0.2)
    return model


@torch.inference_mode()
def logits_of(model, sources):
    return torch.cat([model(torch.tensor([it], device=model.device)).logits for it in sources])
