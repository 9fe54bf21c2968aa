"""transformers' own forward pass on one row at a time: what every engine must agree with."""

import numpy as np
import torch
import torch.nn.functional as F
from transformers.video_utils import VideoMetadata

# Batching reorders floating-point sums, so logits this close may swap places.
NEAR_TIE = 2e-3


@torch.inference_mode()
def logits_after(model, inputs, generated):
    """[len(generated) + 1, vocabulary]: after the prompt, and after each generated token."""
    inputs = dict(inputs)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([generated], dtype=torch.long)], dim=1)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = F.pad(inputs["mm_token_type_ids"], (0, len(generated)))
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    return model(**inputs, use_cache=False).logits[0, -len(generated) - 1 :]


def assert_greedy(model, inputs, tokens):
    logits = logits_after(model, inputs, tokens[:-1])
    shortfall = logits.amax(-1) - logits[range(len(tokens)), tokens]
    assert shortfall.max() <= NEAR_TIE


def chat_inputs(processor, prompt, images=(), frames=(), sounds=(), **options):
    """The processor's tensors for one user turn, with the video of `frames` before the `images`."""
    media = {"images": [list(images)], **options} if images else {}
    if frames:
        metadata = VideoMetadata(len(frames), fps=1, duration=len(frames), frames_indices=list(range(len(frames))))
        media |= {"videos": [[np.stack(frames)]], "video_metadata": [metadata], "do_sample_frames": False}
    parts = [{"type": "video"}] * bool(frames) + [{"type": "image"}] * len(images) + [{"type": "audio"}] * len(sounds)
    parts += [{"type": "text", "text": prompt}] if prompt else []
    media |= {"audio": list(sounds)} if sounds else {}
    chat = [{"role": "user", "content": parts if hasattr(processor, "tokenizer") else prompt}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)


def logprobs_after(model, inputs, generated):
    return logits_after(model, inputs, generated).float().log_softmax(-1)


def choice_logprobs(model, inputs, choices, end_tokens):
    """`choices` has each one's spellings, as tuples of tokens. A token that leads on to a longer one ends none."""
    starts = {tokens[:length] for own in choices for tokens in own for length in range(len(tokens) + 1)}

    def logprob(tokens):
        logprobs, ends = (
            logprobs_after(model, inputs, list(tokens)),
            [end for end in end_tokens if (*tokens, end) not in starts],
        )
        return logprobs[range(len(tokens)), tokens].sum() + logprobs[-1, ends].logsumexp(0)

    return torch.stack([torch.stack(list(map(logprob, own))).logsumexp(0) for own in choices]).double()
