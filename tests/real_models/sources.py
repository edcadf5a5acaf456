"""The PyTorch models to port, small or published: each with a batch, and how to run it."""

import numpy as np
import torch

from tests.real_models import resnet


def randomised(model):
    """Fresh norms and biases are all alike, which would hide a swap."""
    torch.manual_seed(0)
    for name, value in model.state_dict().items():
        if value.ndim == 1:
            is_scale = name.endswith(("weight", "running_var"))
            value.uniform_(0.5, 1.5) if is_scale else value.uniform_(-0.2, 0.2)
    return model


def torch_resnet(is_published):
    size = 224 if is_published else 32
    batch = np.random.default_rng(0).normal(size=(2, 3, size, size)).astype("float32")
    model = resnet.torch_resnet18() if is_published else randomised(resnet.torch_resnet18(4, 10))
    if is_published:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        model.load_state_dict(
            load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
        )
    return model, batch, model


def torch_gpt2(is_published):
    from transformers import GPT2Config, GPT2LMHeadModel

    if is_published:
        model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    else:
        sizes = {"n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2}
        torch.manual_seed(0)
        model = randomised(
            GPT2LMHeadModel(GPT2Config(vocab_size=50, initializer_range=0.4, **sizes))
        )
    batch = np.random.default_rng(0).integers(0, model.config.vocab_size, (2, 8))
    return model, batch, lambda ids: model(ids).logits


def torch_bert(is_published):
    from transformers import BertConfig, BertModel

    if is_published:
        model = BertModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    else:
        sizes = {"hidden_size": 8, "intermediate_size": 12, "max_position_embeddings": 16}
        sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2}
        torch.manual_seed(0)
        model = randomised(BertModel(BertConfig(vocab_size=50, initializer_range=0.4, **sizes)))
    batch = np.random.default_rng(0).integers(1, model.config.vocab_size, (2, 8))
    return model, batch, lambda ids: tuple(model(ids).values())
