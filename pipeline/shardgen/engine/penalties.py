"""The repetition, presence and frequency penalties, with vLLM's meaning and order."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shardgen.engine.output import SequenceOutput
from shardgen.kernels.device import upload


def penalise(logits: Tensor, pairs: Sequence[tuple[SequenceOutput, Sequence[int]]]) -> None:
    """Changes float32 logits in place. Each output has a line for its next token, and one after each draft token."""
    lines = [(output, draft[:ahead]) for output, draft in pairs for ahead in range(len(draft) + 1)]
    params = lines[0][0].params
    if params.repetition_penalty != 1:
        rows, tokens = _places([output.distinct + array("i", drafted) for output, drafted in lines], logits)
        penalties = torch.tensor([output.params.repetition_penalty for output, _ in lines], dtype=logits.dtype)
        values, penalty = logits[rows, tokens], upload(penalties, logits.device)[rows]
        logits[rows, tokens] = torch.where(values < 0, values * penalty, values / penalty)
    if params.penalises_output:
        counted = [output.token_counts.after(drafted) for output, drafted in lines]
        if any(tokens for tokens, _ in counted):
            rows, tokens = _places([tokens for tokens, _ in counted], logits)
            counts = upload(
                torch.frombuffer(bytearray().join(counts for _, counts in counted), dtype=torch.int32), logits.device
            )
            table = [(output.params.presence_penalty, output.params.frequency_penalty) for output, _ in lines]
            presence, frequency = upload(torch.tensor(table, dtype=logits.dtype), logits.device)[rows].T
            logits[rows, tokens] -= presence + frequency * counts


def _places(tokens_by_line: Sequence["array[int]"], logits: Tensor) -> Tensor:
    """[2, tokens]: the line of each, and its id."""
    rows = np.arange(len(tokens_by_line), dtype=np.int32).repeat(list(map(len, tokens_by_line)))
    return upload(torch.from_numpy(np.stack([rows, np.frombuffer(b"".join(tokens_by_line), np.int32)])), logits.device)
