"""Random-weight models with the shapes of the papers' own. They take as long to run, and need no large download."""

from pathlib import Path
from typing import Any

import torch
import transformers as tf

from drno.core.settings import DEFAULT_MODEL

DEPTHS = {"llava-7b": 32, "llama-8b": 32, "qwen-2b": 24}


def _parts(name: str, depth: int, words: Any) -> tuple[Any, Any]:
    "The configuration and the processor. `words` lends its tokenizer and chat template."
    tokenizer = words.tokenizer
    text = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("pad", "bos", "eos")}
    text |= {"num_hidden_layers": depth, "max_position_embeddings": 32_768}
    if name == "llava-7b":  # Mistral's defaults are the 7B's, and LLaVA-NeXT's are CLIP ViT-L/14 at 336 pixels
        mistral = tf.MistralConfig(**text, vocab_size=len(tokenizer), sliding_window=None)
        config = tf.LlavaNextConfig(text_config=mistral, image_token_index=tokenizer.convert_tokens_to_ids("<image>"))
        images = tf.LlavaNextImageProcessorPil(size={"shortest_edge": 336}, crop_size=336)
        counts = {"patch_size": 14, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
        return config, tf.LlavaNextProcessor(images, tokenizer, chat_template=words.chat_template, **counts)
    tokenizer._processor_class = None  # or it would be loaded as part of that processor
    tokenizer.chat_template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    )
    if name == "llama-8b":
        return tf.LlamaConfig(**text, vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8), tokenizer
    text |= {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 8, "num_key_value_heads": 2}
    return tf.Qwen3_5TextConfig(**text, linear_num_value_heads=16, tie_word_embeddings=True), tokenizer


def sized(name: str, folder: Path, device: str, depth: int | None = None) -> str:
    "Save the model in `folder`, unless it is there already."
    folder /= f"{name}-{depth or DEPTHS[name]}-layers"
    if not folder.exists():
        config, processor = _parts(name, depth or DEPTHS[name], tf.AutoProcessor.from_pretrained(DEFAULT_MODEL))
        loader = tf.AutoModelForImageTextToText if hasattr(config, "vision_config") else tf.AutoModelForCausalLM
        torch.manual_seed(0)
        with torch.device(device):
            loader.from_config(config, dtype=torch.bfloat16).save_pretrained(draft := folder.with_suffix(".part"))
        processor.save_pretrained(draft)
        draft.rename(folder)
        torch.cuda.empty_cache()
    return str(folder)
