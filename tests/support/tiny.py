"""Tiny random models of the real classes, with real tokenizers and processors, built without a network."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CHATML = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PARTS_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<{{ part.type }}>{% endif %}{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
# Weights this large make the next token depend on the whole context, so a wrong cache shows.
TEXT_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
}
# With this many end tokens a random model's rows end at different times.
EXTRA_END_TOKENS = [7, 40, 77, 110, 150, 190, 220]


def byte_tokenizer(specials=(), chat_template=CHATML, **named):
    """One token a byte. Like Llama's, it adds BOS and has no pad token."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>", *specials])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<|im_end|>", chat_template=chat_template, **named
    )


def randomised(model_class, config):
    torch.manual_seed(0)
    model = model_class.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms start at one and biases at zero, where dropping them would not show
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = EXTRA_END_TOKENS
    return model


def text_model(family="llama", **changes):
    tokenizer = byte_tokenizer()
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 256, "eos_token_id": 258}
    config = transformers.AutoConfig.for_model(family, **TEXT_SIZES | tokens | changes)
    return randomised(transformers.AutoModelForCausalLM, config), tokenizer


def smolvlm():
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    specials = ["<image>", "<video>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]
    tokenizer = byte_tokenizer(specials, chat_template=None)
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    processor = transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(**sizes),
        tokenizer,
        transformers.SmolVLMVideoProcessor(**sizes),
        image_seq_len=4,
        chat_template=PARTS_TEMPLATE,
    )
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.SmolVLMConfig(
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), "eos_token_id": 258, **TEXT_SIZES},
        vision_config={**vision, "image_size": 32, "patch_size": 8, "initializer_range": 0.2},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=None,
    )
    return randomised(transformers.AutoModelForImageTextToText, config), processor


def save(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
