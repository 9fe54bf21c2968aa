"""A broken drafter is still lossless, so its logits are held against those of transformers' own candidate generator."""

import pytest
import torch
import transformers
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

from shardgen.models.families import build_decoder
from support import tiny
from support.families import Oracle, run_engine
from support.gpu import call_again

pytestmark = pytest.mark.usefixtures("windows_fill", "the_device_lags")

DEPTH = 3


@torch.inference_mode()
def their_drafts(model, assistant, tokens):
    tokens = torch.tensor([tokens])
    outputs = model(tokens[:, :-1], output_hidden_states=True, return_shared_kv_states=True)
    outputs.hidden_states = [own[:, -1:] for own in outputs.hidden_states]  # releases differ in which they take
    assistant.generation_config.num_assistant_tokens = DEPTH
    generator = SinglePositionMultiTokenCandidateGenerator(
        input_ids=tokens,
        assistant_model=assistant,
        target_model_input_embeddings=model.get_input_embeddings(),
        generation_config=transformers.GenerationConfig(max_length=999),
        model_kwargs={},
    )
    drafted, logits = generator.get_candidates(
        tokens,
        model_kwargs={"attention_mask": torch.ones_like(tokens)},
        model_outputs=outputs,
        is_first_iteration=False,
        n_last_matches=0,
    )
    return drafted[0, -DEPTH:].tolist(), logits[0]


@pytest.mark.parametrize(("size", "centroids", "captured"), [("E4B", True, False), ("31B", False, True)])
def test_draft_logits_match_step_by_step(size, centroids, captured):
    model, _ = tiny.gemma4(size)
    assistant = tiny.gemma4_assistant(model, centroids)
    decoder, seen, checked = build_decoder(model, assistant=assistant), [], []
    scores = decoder.assistant.scores
    decoder.assistant.scores = lambda batch: seen.append(scores(batch)) or seen[-1]

    class Checking(Oracle):
        """Before each step, so also after drafts of which any part was accepted."""

        def propose(self, rows, decodes_of):
            seen.clear()
            drafts = decoder.draft(decodes_of(rows), DEPTH)
            for number, row in enumerate(rows):
                expected, logits = their_drafts(model, assistant, list(row.tokens(0)))
                for theirs, (ours, tokens) in zip(logits, seen, strict=True):
                    assert (tokens is not None) == centroids
                    torch.testing.assert_close(
                        ours[number], theirs[tokens[number]] if centroids else theirs, atol=1e-4, rtol=0
                    )
                assert drafts[number] == expected
                checked.append(row.length)
            return super().propose(rows, decodes_of)

    def capture():
        decoder.capture_graphs(call_again)

    torch.manual_seed(0)
    rows = [({"input_ids": torch.randint(256, (1, length))}, 14) for length in (2, 35, 66, 72)]
    drafter = Checking()
    run_engine(decoder, rows, drafter=drafter, after_allocating=capture if captured else lambda: None)
    assert drafter.accepted == {"none", "some", "all"} and min(checked) < tiny.GEMMA_WINDOW < max(checked)
