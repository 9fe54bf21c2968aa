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
TOWER_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER_SIZES |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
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
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # as initialised, recurrent state fades within a token, which would hide its faults
            parameter.data.fill_(-4)
        if parameter.ndim == 1:  # norms start at one and biases at zero, where dropping them would not show
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.generation_config.eos_token_id = EXTRA_END_TOKENS
    return model


def text_model(family="llama", **changes):
    tokenizer = byte_tokenizer()
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 256, "eos_token_id": 258}
    config = transformers.AutoConfig.for_model(family, **TEXT_SIZES | tokens | changes)
    return randomised(transformers.AutoModelForCausalLM, config), tokenizer


def smolvlm(idefics3=False):
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    specials = ["<image>", "<video>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]
    tokenizer = byte_tokenizer(specials, chat_template=None)
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    common = {"image_seq_len": 4, "chat_template": PARTS_TEMPLATE}
    if idefics3:
        processor = transformers.Idefics3Processor(transformers.Idefics3ImageProcessor(**sizes), tokenizer, **common)
    else:
        images, videos = transformers.SmolVLMImageProcessor(**sizes), transformers.SmolVLMVideoProcessor(**sizes)
        processor = transformers.SmolVLMProcessor(images, tokenizer, videos, **common)
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = (transformers.Idefics3Config if idefics3 else transformers.SmolVLMConfig)(
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), "eos_token_id": 258, **TEXT_SIZES},
        vision_config={**vision, "image_size": 32, "patch_size": 8, "initializer_range": 0.2},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=None,
    )
    return randomised(transformers.AutoModelForImageTextToText, config), processor


def _parts_template(**placeholders):
    choices = "".join(f"{{% elif part.type == '{kind}' %}}{text}" for kind, text in placeholders.items())
    return PARTS_TEMPLATE.replace("{% else %}<{{ part.type }}>", choices)


def qwen3_5(moe=False, **changes):
    image, video, start, end = specials = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    tokenizer = byte_tokenizer(specials, chat_template=None)
    patches = {"patch_size": 16, "merge_size": 2, "temporal_patch_size": 2}
    processor = transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**patches, size={"shortest_edge": 32 * 32, "longest_edge": 160 * 160}),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**patches, size={"shortest_edge": 64 * 64, "longest_edge": 256 * 256}),
        chat_template=_parts_template(image=start + image + end, video=start + video + end),
    )
    experts = EXPERTS | {"shared_expert_intermediate_size": 32}
    text = (
        TEXT_SIZES
        | (experts if moe else {})
        | {
            "vocab_size": len(tokenizer),
            "num_hidden_layers": 4,
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "head_dim": 32,
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 16,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 100.0,
                "partial_rotary_factor": 0.5,
                "mrope_section": [3, 3, 2],
            },
        }
    )
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    names = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    config = (transformers.Qwen3_5MoeConfig if moe else transformers.Qwen3_5Config)(
        text_config=text | changes,
        vision_config={**vision, "num_position_embeddings": 16, "patch_size": 16},
        **dict(zip(names, tokenizer.convert_tokens_to_ids(specials), strict=True)),
    )
    return randomised(transformers.AutoModelForImageTextToText, config), processor


def qwen_vl(kind="qwen3_vl", **changes):
    """Qwen2-VL, Qwen2.5-VL, or Qwen3-VL with or without experts."""
    model, processor = qwen3_5()
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]}
    text = TEXT_SIZES | {"vocab_size": len(processor.tokenizer), "eos_token_id": 258, "bos_token_id": 256}
    text |= {"num_hidden_layers": 3, "rope_parameters": rope}
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"patch_size": 16, "initializer_range": 0.2}
    if kind.startswith("qwen3"):
        text |= {"head_dim": 16} | (EXPERTS | {"mlp_only_layers": [1]} if "moe" in kind else {})
        vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    else:
        vision |= {"window_size": 64, "fullatt_block_indexes": [1], "tokens_per_second": 2}
        vision |= {"embed_dim": 32, "hidden_size": 64} if kind == "qwen2_vl" else {}
        video = transformers.Qwen2VLVideoProcessor(patch_size=16, size=dict(processor.image_processor.size))
        processor = (transformers.Qwen2VLProcessor if kind == "qwen2_vl" else transformers.Qwen2_5_VLProcessor)(
            processor.image_processor, processor.tokenizer, video, chat_template=processor.chat_template
        )
    tokens = {name: value for name, value in model.config.to_dict().items() if name.endswith("_token_id")}
    config = transformers.AutoConfig.for_model(kind, text_config=text | changes, vision_config=vision, **tokens)
    return randomised(transformers.AutoModelForImageTextToText, config), processor


def llava(tower="siglip_vision_model"):
    """With SigLIP it is laid out as JoyCaption is."""
    tokenizer, is_clip = byte_tokenizer(["<image>"], chat_template=None), tower.startswith("clip")
    strategy, size = "default" if is_clip else "full", {"height": 32, "width": 32}
    processor = transformers.LlavaProcessor(
        transformers.SiglipImageProcessor(size=size), tokenizer, 8, strategy, PARTS_TEMPLATE, "<image>", int(is_clip)
    )
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), "eos_token_id": 258, **TEXT_SIZES},
        vision_config={"model_type": tower, **TOWER_SIZES},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_select_strategy=strategy,
    )
    return randomised(transformers.AutoModelForImageTextToText, config), processor


def internvl():
    names = {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>", "video": "<video>"}
    named, size = {f"{name}_token": token for name, token in names.items()}, {"height": 32, "width": 32}
    tokenizer = byte_tokenizer(named.values(), None, extra_special_tokens=named)
    processor = transformers.InternVLProcessor(
        transformers.GotOcr2ImageProcessor(size=size, max_patches=3),
        tokenizer,
        transformers.InternVLVideoProcessor(size=size),
        image_seq_length=4,
        chat_template=_parts_template(image="<IMG_CONTEXT>", video="<video>"),
    )
    config = transformers.InternVLConfig(
        text_config={"model_type": "qwen2", "vocab_size": len(tokenizer), "eos_token_id": 258, **TEXT_SIZES},
        vision_config=TOWER_SIZES,
        image_token_id=tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"),
    )
    return randomised(transformers.AutoModelForImageTextToText, config), processor


# What tells the four sizes apart.
GEMMA_4 = {
    "E2B": {"num_key_value_heads": 1, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "E4B": {"num_kv_shared_layers": 2},
    "31B": {
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
    },
}
GEMMA_4["26B"] = GEMMA_4["31B"] | {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
GEMMA_WINDOW = 40


def gemma4(size="E4B", hears=False, **changes):
    named = {f"{name}_token": f"<|{name}|>" for name in ("image", "boi", "eoi", "audio", "boa", "eoa")}
    tokenizer = byte_tokenizer(
        [*named.values(), "<|video|>", "<pad>"], None, extra_special_tokens=named, pad_token="<pad>"
    )
    patches = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(**patches),
        tokenizer,
        transformers.Gemma4VideoProcessor(**patches, num_frames=2),
        chat_template=_parts_template(image="<|image|>", video="<|video|>", audio="<|audio|>"),
    )
    text = TEXT_SIZES | {
        "vocab_size": len(tokenizer),
        "vocab_size_per_layer_input": changes.get("vocab_size", len(tokenizer)),
        "hidden_size_per_layer_input": 16,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": GEMMA_WINDOW,
        "head_dim": 16,
        "global_head_dim": 32,
        "final_logit_softcapping": 5.0,
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": 258,
        "tie_word_embeddings": False,  # tied, a random model only repeats its last token
    }
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 16, "patch_size": 4}
    audio = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 48}
    audio |= {"subsampling_conv_channels": [128, 8], "initializer_range": 0.2}
    config = transformers.Gemma4Config(
        text_config=text | GEMMA_4[size] | changes,
        vision_config={
            **vision,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "pooling_kernel_size": 2,
            "position_embedding_size": 64,
            **dict.fromkeys(("standardize", "use_clipped_linears"), size in ("31B", "E2B")),
            "initializer_range": 0.2,
        },
        audio_config=audio if hears else None,
        initializer_range=0.2,
        tie_word_embeddings=False,
        **{f"{kind}_token_id": tokenizer.convert_tokens_to_ids(f"<|{kind}|>") for kind in ("image", "video", "audio")},
    )
    model = randomised(transformers.AutoModelForImageTextToText, config)
    # It starts as all ones, which would drown the pixels and hide their order.
    model.model.vision_tower.patch_embedder.position_embedding_table.data.normal_(std=0.2)
    for name, buffer in model.model.vision_tower.named_buffers():
        if name.startswith("std_"):
            buffer.normal_()
        elif name.endswith(("_min", "_max")):
            buffer.fill_(2 if name.endswith("_max") else -2)
    for index, layer in enumerate(model.model.language_model.layers):
        layer.layer_scalar.fill_(0.7 + 0.2 * index)
        layer.self_attn.q_norm.weight.data *= 0.3  # attention is not scaled, so trained norms are small
    return model, processor


def qwen3_asr(**changes):
    """Like the real one's, its template has the system text and the sound, and no place for the user's text."""
    named = {"audio_token": "<|audio_pad|>", "audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>"}
    tokenizer = byte_tokenizer(
        [*named.values(), "<asr_text>"], None, extra_special_tokens=named, pad_token="<|im_end|>"
    )
    template = (
        "<s>{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
        "{% if part.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>"
        "{% elif message.role == 'system' %}{{ part.text }}{% endif %}{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    processor = transformers.Qwen3ASRProcessor(transformers.Qwen3ASRFeatureExtractor(), tokenizer, template)
    audio = {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48, "d_model": 32, "output_dim": 64}
    config = transformers.Qwen3ASRConfig(
        audio_config=audio | {"downsample_hidden_size": 8, "n_window_infer": 200, "initializer_range": 0.2},
        text_config=TEXT_SIZES | {"model_type": "qwen3", "vocab_size": len(tokenizer), "head_dim": 16} | changes,
        audio_token_id=tokenizer.convert_tokens_to_ids("<|audio_pad|>"),
        **dict.fromkeys(("eos_token_id", "pad_token_id"), 258),
        initializer_range=0.2,
        tie_word_embeddings=False,
    )
    return randomised(transformers.AutoModelForMultimodalLM, config), processor


def gemma4_unified(**changes):
    """The 12B's kind, which has no vision tower."""
    model, theirs = gemma4("31B", **changes)
    patches = {"patch_size": 4, "pooling_kernel_size": 2}
    processor = transformers.Gemma4UnifiedProcessor(
        transformers.Gemma4UnifiedAudioFeatureExtractor(),
        transformers.Gemma4UnifiedImageProcessor(**patches, max_soft_tokens=70),
        theirs.tokenizer,
        transformers.Gemma4UnifiedVideoProcessor(**patches, max_soft_tokens=70, num_frames=2),
    )
    text = TEXT_SIZES | {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 16, "global_head_dim": 32}
    config = transformers.Gemma4UnifiedConfig(
        text_config=text | {"eos_token_id": 258} | changes,
        vision_config=patches | {"mm_embed_dim": 32, "output_proj_dims": 32},
        **{f"{kind}_token_id": getattr(model.config, f"{kind}_token_id") for kind in ("image", "video", "audio")},
    )
    return randomised(transformers.AutoModelForImageTextToText, config), processor


def gemma4_assistant(target, centroids=False, **changes):
    theirs = target.config.get_text_config()
    text = TEXT_SIZES | {"hidden_size": 32, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
    text |= {"global_head_dim": 32, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {name: getattr(theirs, name) for name in ("vocab_size", "sliding_window", "attention_k_eq_v")}
    text |= {"num_global_key_value_heads": 1} if theirs.attention_k_eq_v else {}
    clusters = next(count for count in range(3, 300) if theirs.vocab_size % count == 0)
    config = transformers.Gemma4AssistantConfig(
        text_config=transformers.Gemma4TextConfig(**text | changes.pop("text", {})),
        **{"backbone_hidden_size": theirs.hidden_size, "num_centroids": clusters} | changes,
        use_ordered_embeddings=centroids,
        centroid_intermediate_top_k=2,
        initializer_range=0.2,
    )
    model = randomised(transformers.AutoModelForCausalLM, config)
    for layer in model.model.layers:
        layer.self_attn.q_norm.weight.data *= 0.3
    if centroids:
        model.masked_embedding.token_ordering.copy_(torch.randperm(theirs.vocab_size))
    return model


def save(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
