"""Tiny models that see, each with its family's own chat template, processor and keys."""

import functools
import importlib
import importlib.util
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from benchmarks.census.checkpoints import write_checkpoint
from tests.hub_layouts import CONFIGS

VOCABULARY = 320
TEMPLATES = Path(importlib.util.find_spec("trl").submodule_search_locations[0], "chat_templates")


@dataclass(frozen=True)
class Seeing:
    processor: str
    template: str
    end_of_turn: str
    tokens: dict
    """Special tokens, by the config's name for their id or by any other."""
    images: dict
    config: dict
    whole: dict = field(default_factory=dict)
    named: dict = field(default_factory=dict)


def _changed(config, text=None, vision=None, **others):
    return {
        **config,
        "text_config": {**config["text_config"], **(text or {})},
        "vision_config": {**config["vision_config"], **(vision or {})},
        **others,
    }


_IDEFICS_TOKENS = ["<|im_start|>", "<fake_token_around_image>", "<global-img>"]
_IDEFICS_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "start": "<|im_start|>",
}
_QWEN_IMAGES = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "merge_size": 2}
_QWEN_IMAGES |= {"size": {"shortest_edge": 256, "longest_edge": 1600}}
_AXES = {"rope_type": "default", "mrope_section": [4, 2, 2], "rope_theta": 100.0}
_INTERLEAVED = {"rope_parameters": {**_AXES, "mrope_interleaved": True, "partial_rotary_factor": 1.0}}
_QWEN3_TOWER = {"patch_size": 4, "depth": 2}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN3_VL = _changed(CONFIGS["qwen3_vl"], _INTERLEAVED, _QWEN3_TOWER)
_QWEN3_5 = _changed(CONFIGS["qwen3_5"], _INTERLEAVED, _QWEN3_TOWER)
_QWEN2_TEXT = {**CONFIGS["qwen3_vl"]["text_config"], "rope_parameters": _AXES}


def _qwen(processor, template, config):
    return Seeing(processor, template, "<|im_end|>", _QWEN_TOKENS, _QWEN_IMAGES, config)


def _idefics(processor, images):
    return Seeing(
        processor,
        "smolvlm",
        "<end_of_utterance>",
        {"image_token_id": "<image>", **{token: token for token in _IDEFICS_TOKENS}},
        {
            "image_processor_type": images,
            "size": {"longest_edge": 64},
            "max_image_size": {"longest_edge": 32},
        },
        CONFIGS["idefics3"],
        {"image_seq_len": 4},
    )


SEEING = {
    "idefics3": _idefics("idefics3.Idefics3Processor", "Idefics3ImageProcessor"),
    "gemma3": Seeing(
        "gemma3.Gemma3Processor",
        "gemma3",
        "<end_of_turn>",
        {
            "image_token_index": "<image_soft_token>",
            "boi_token_index": "<start_of_image>",
            "eoi_token_index": "<end_of_image>",
            "start": "<start_of_turn>",
        },
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
        _changed(CONFIGS["gemma3"], mm_tokens_per_image=16),
        {"image_seq_length": 16},
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    ),
    "qwen3_vl": _qwen("qwen3_vl.Qwen3VLProcessor", "qwen3_vl", _QWEN3_VL),
    "qwen3_5": _qwen("qwen3_vl.Qwen3VLProcessor", "qwen3_5_nothink", _QWEN3_5),
    "mistral3": Seeing(
        "pixtral.PixtralProcessor",
        "mistral_medium_3_5",
        "</s>",
        {
            "image_token_index": "[IMG]",
            **{it: it for it in ("[IMG_BREAK]", "[IMG_END]", "[INST]", "[/INST]")},
        },
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 32}, "patch_size": 4},
        _changed(CONFIGS["mistral3"], vision={"patch_size": 4}),
        {"patch_size": 4, "spatial_merge_size": 2},
    ),
    "gemma4": Seeing(
        "gemma4.Gemma4Processor",
        "gemma4",
        "<turn|>",
        {
            "image_token_id": "<|image|>",
            "boi_token_id": "<|image>",
            "eoi_token_id": "<image|>",
            "start": "<|turn>",
        },
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "max_soft_tokens": 70},
        _changed(
            CONFIGS["gemma4"],
            {"use_bidirectional_attention": "vision", "vocab_size_per_layer_input": VOCABULARY},
            {"patch_size": 2, "position_embedding_size": 64},
        ),
        named={"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
    ),
    "smolvlm": _idefics("smolvlm.SmolVLMProcessor", "SmolVLMImageProcessor"),
    "qwen2_vl": _qwen(
        "qwen2_vl.Qwen2VLProcessor",
        "qwen2_5_vl",
        {
            "text_config": _QWEN2_TEXT,
            "vision_config": {
                "depth": 1,
                "embed_dim": 32,
                "hidden_size": 64,
                "num_heads": 2,
                "patch_size": 4,
            },
        },
    ),
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl.Qwen2_5_VLProcessor",
        "qwen2_5_vl",
        {
            "text_config": _QWEN2_TEXT,
            "vision_config": {
                **{
                    "depth": 2,
                    "hidden_size": 32,
                    "intermediate_size": 32,
                    "out_hidden_size": 64,
                    "num_heads": 2,
                },
                **{"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
            },
        },
    ),
    "qwen3_vl_moe": _qwen("qwen3_vl.Qwen3VLProcessor", "qwen3_vl", _changed(_QWEN3_VL, _EXPERTS)),
    "qwen3_5_moe": _qwen(
        "qwen3_vl.Qwen3VLProcessor",
        "qwen3_5_nothink",
        _changed(_QWEN3_5, {**_EXPERTS, "shared_expert_intermediate_size": 64}),
    ),
}
MAIN = list(SEEING)[:5]


def save_seeing_model(folder, name):
    family, folder = SEEING[name], Path(folder)
    special = ["<pad>", "<bos>", family.end_of_turn, *family.tokens.values()]
    alphabet = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    ids = {key: special.index(token) for key, token in family.tokens.items() if "_token_i" in key}
    config = _changed(family.config, {"vocab_size": VOCABULARY, "max_position_embeddings": 4096}, **ids)
    write_checkpoint(folder, name, AutoConfig.for_model(name, **json.loads(json.dumps(config))))
    PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<bos>",
        eos_token=family.end_of_turn,
        pad_token="<pad>",
        chat_template=(TEMPLATES / f"{family.template}.jinja").read_text(),
        extra_special_tokens=family.named,
    ).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(family.images))
    (folder / "processor_config.json").write_text(json.dumps(family.whole))
    return str(folder)


def load_processor(folder, name):
    """transformers' own, from the folder's files. The tests have no torchvision, which its video part needs."""
    module, class_name = SEEING[name].processor.split(".")
    load = functools.partial(AutoImageProcessor.from_pretrained, backend="pil")
    own = f"transformers.models.{module}.image_processing"
    if module in ("pixtral", "gemma4"):
        sys.modules.setdefault(f"{own}_{module}", importlib.import_module(f"{own}_pil_{module}"))
    elif module in ("idefics3", "smolvlm"):  # The auto class of transformers 5.17 doesn't find these.
        pillows = importlib.import_module(f"{own}_pil_{module}")
        load = getattr(pillows, class_name.replace("Processor", "ImageProcessorPil")).from_pretrained
    whole = getattr(importlib.import_module(f"transformers.models.{module}.processing_{module}"), class_name)

    class OnlyImages(whole):
        def check_argument_for_proper_class(self, *_):
            pass

    tokenizer = AutoTokenizer.from_pretrained(folder)
    parts = {
        "image_processor": load(folder),
        "tokenizer": tokenizer,
    }
    stored = json.loads(Path(folder, "processor_config.json").read_text())
    return OnlyImages(
        **dict.fromkeys(whole.get_attributes()) | parts | stored, chat_template=tokenizer.chat_template
    )
