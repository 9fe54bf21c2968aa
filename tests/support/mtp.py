"""Qwen3.5's MTP head as a plain forward pass over whole sequences, from transformers' own layers."""

from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from support import tiny


class PlainHead(nn.Module):
    def __init__(self, model):
        super().__init__()
        backbone, size = model.get_decoder(), model.config.get_text_config().hidden_size
        self.fc = nn.Linear(2 * size, size, bias=False)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (deepcopy(backbone.norm) for _ in range(3))
        self.layers = nn.ModuleList([deepcopy(backbone.layers[-1])])
        for parameter in self.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)

    def forward(self, model, embeddings, previous, positions):
        """embeddings: [rows, tokens, size]; previous: the hidden state before each; positions: [3, rows, tokens]."""
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(previous)], -1))
        mask = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        rotation = model.get_decoder().rotary_emb(x, positions)
        return self.norm(self.layers[0](x, position_embeddings=rotation, attention_mask=mask))


def save(folder, model, processor, head):
    """The head's experts are stored apart."""
    tensors = load_file(file := Path(tiny.save(folder, model, processor), "model.safetensors"))
    for name, tensor in head.state_dict().items():
        owner, _, part = name.rpartition(".")
        if not owner.endswith("experts"):
            tensors[f"mtp.{name}"] = tensor.clone()
            continue
        for number, expert in enumerate(tensor):
            parts = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
            pairs = zip(parts, expert.chunk(len(parts)), strict=True)
            tensors |= {f"mtp.{owner}.{number}.{own}.weight": matrix.clone() for own, matrix in pairs}
    save_file(tensors, file, {"format": "pt"})
    return str(folder)
