"""An audio tower. It is transformers' own, as it takes a small share of the time that its tokens then do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from shardgen.kernels.device import upload
from shardgen.models.vision.base import Vision, VisionInput, runs_of
from shardgen.types.prepared import PreparedRequest

SOUND_NAMES = frozenset({"input_features", "input_features_mask"})


class Sounds:
    """The inputs' pixels are [frames, mel bins], and their layout says which frames are real."""

    def __init__(self, model: Any, has_frames_last: bool) -> None:
        self._model, self._has_frames_last, self.token = model, has_frames_last, int(model.config.audio_token_id)

    def split(self, request: PreparedRequest) -> list[VisionInput]:
        if (features := request.media.get("input_features")) is None:
            return []
        features = features.transpose(1, 2) if self._has_frames_last else features
        sounds = zip(features, request.media["input_features_mask"], runs_of(request, self.token), strict=True)
        return [
            VisionInput(self.token, len(mask), frames, mask, stop - start) for frames, mask, (start, stop) in sounds
        ]

    def encode(self, inputs: list[VisionInput]) -> Sequence[Tensor]:
        model, counts = self._model, [item.tokens for item in inputs]
        features = upload(pad_sequence([item.pixels for item in inputs], batch_first=True), model.device)
        mask = upload(pad_sequence([item.layout for item in inputs], batch_first=True), model.device)
        features = (features.transpose(1, 2).contiguous() if self._has_frames_last else features).to(model.dtype)
        output = model.model.get_audio_features(features, mask, return_dict=True)
        tokens: Tensor = output.pooler_output.to(model.dtype)
        if tokens.ndim == 3:  # Gemma's has a padded line for each sound, and Qwen's has them end to end
            tokens = torch.cat([line[:count] for line, count in zip(tokens, counts, strict=True)])
        return list(tokens.split(counts))


class Qwen3ASRSound(Vision):
    """That model takes no pictures."""

    names = SOUND_NAMES

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sounds = Sounds(self._model, has_frames_last=True)

    def split(self, request: PreparedRequest) -> list[VisionInput]:
        return self._sounds.split(request)

    def encode(self, inputs: list[VisionInput]) -> Sequence[Tensor]:
        return self._sounds.encode(inputs)
