import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from shardgen.prepare.tokens import encode_text
from support import tiny


@pytest.fixture(scope="module")
def tokenizers():
    return [transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), tiny.byte_tokenizer()]


@given(
    parts=st.lists(st.text(max_size=8) | st.sampled_from(["<|im_end|>", " the", "\n\n"]), max_size=6),
    special=st.booleans(),
)
def test_it_gives_the_tokenizers_own_tokens(tokenizers, parts, special):
    for tokenizer in tokenizers:
        text = "".join(parts)
        assert encode_text(tokenizer, text, special) == tokenizer.encode(text, add_special_tokens=special)


def test_a_backend_left_truncating_cuts_no_prompt():
    tokenizer = tiny.byte_tokenizer()
    tokenizer("another caller", truncation=True, max_length=3)
    assert len(encode_text(tokenizer, "0123456789", False)) == 10
