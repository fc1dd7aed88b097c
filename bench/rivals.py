"""The rivals' side of the model rows, run in .venv-bench. Batches are padded on the left."""

import io
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

from .sides import Done, Name


class Asked(NamedTuple):
    text: str  # in the chat template
    image: Path | bytes | None
    letters: tuple[int, ...]  # none for free form


class Setting(NamedTuple):
    layer: int
    vector: torch.Tensor
    gate: torch.Tensor | None  # the weights of a sigmoid on the last token


def batches(model: Name, things: Sequence[Any]) -> list[Sequence[Any]]:
    size = 16 if model.device == "cpu" or getattr(things[0], "image", None) else 128
    return [things[i : i + size] for i in range(0, len(things), size)]


def encode(model: Name, batch: Sequence[Asked]) -> Any:
    files = [io.BytesIO(a.image) if isinstance(a.image, bytes) else a.image for a in batch if a.image]
    processor, texts = reader(model.model), [a.text for a in batch]
    eyes: dict[str, Any] = {"images": [[Image.open(f).convert("RGB")] for f in files]} if files else {}
    if files and hasattr(processor.image_processor, "do_image_splitting"):
        eyes["do_image_splitting"] = False
    return processor(text=texts, padding=True, add_special_tokens=False, return_tensors="pt", **eyes).to(model.device)


@cache
def reader(name: str) -> Any:
    processor = transformers.AutoProcessor.from_pretrained(name)
    getattr(processor, "tokenizer", processor).padding_side = "left"
    return processor


@cache
def loaded(model: Name) -> tuple[Any, Any]:
    "The model, after one pass to warm it up, and its processor."
    torch.set_grad_enabled(False)
    sees = hasattr(transformers.AutoConfig.from_pretrained(model.model), "vision_config")
    loader = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    hf, processor = loader.from_pretrained(model.model, dtype=model.dtype, device_map=model.device), reader(model.model)
    Image.new("RGB", (64, 64)).save(image := io.BytesIO(), "PNG")
    hf(**encode(model, [Asked(processor.image_token, image.getvalue(), ()) if sees else Asked("Ready?", None, ())]))
    return hf, processor


@cache
def traced(model: Name, sees: bool) -> Any:
    import nnsight

    task = "image-text-to-text" if sees else "text-generation"
    return nnsight.TransformersModel(
        model.model, task=task, device_map=model.device, dtype=getattr(torch, model.dtype), dispatch=True
    )


def nnsight(model: Name, asked: Sequence[Asked], layers: Sequence[int]) -> Callable[[], Done]:
    torch.set_grad_enabled(False)
    lm = traced(model, sees := bool(asked[0].image))
    decoder = (
        next(getattr(lm.model, n) for n in ("text_model", "language_model") if hasattr(lm.model, n))
        if sees
        else lm.model
    )
    blocks = decoder.layers

    def read(batch: Sequence[Asked]) -> torch.Tensor:
        found: list[torch.Tensor] = []
        with lm.trace(**encode(model, batch)) as tracer:
            for layer in layers:
                found.append(blocks[layer].output[:, -1])
            tracer.stop()
        return torch.stack(found, 1).cpu()

    read(asked[:1])
    return lambda: Done(len(asked), torch.cat([read(batch) for batch in batches(model, asked)]).float().numpy())


@cache
def bridged(model: Name) -> Any:
    from transformer_lens.model_bridge import TransformerBridge

    return TransformerBridge.boot_transformers(model.model, device=model.device, dtype=getattr(torch, model.dtype))


def transformer_lens(model: Name, asked: Sequence[Asked], layers: Sequence[int]) -> Callable[[], Done]:
    torch.set_grad_enabled(False)
    bridge, names = bridged(model), [f"blocks.{layer}.hook_out" for layer in layers]
    end = {"stop_at_layer": layers[-1] + 1} if layers[-1] + 1 < bridge.cfg.n_layers else {"return_type": None}

    def read(batch: Sequence[Asked]) -> torch.Tensor:
        inputs = encode(model, batch)
        kept = bridge.run_with_cache(inputs.input_ids, attention_mask=inputs.attention_mask, names_filter=names, **end)
        return torch.stack([kept[1][name][:, -1] for name in names], 1).cpu()

    read(asked[:1])
    return lambda: Done(len(asked), torch.cat([read(batch) for batch in batches(model, asked)]).float().numpy())


def chances(logits: torch.Tensor, batch: Sequence[Asked]) -> list[float]:
    return [p for z, a in zip(logits, batch, strict=True) for p in z[list(a.letters)].float().softmax(0).tolist()]


def steering(setting: Setting, device: str) -> Callable[..., torch.Tensor]:
    vector, gate = setting.vector.to(device), None if setting.gate is None else setting.gate.to(device)

    def hook(_: Any, __: Any, h: torch.Tensor) -> torch.Tensor:
        if h.shape[1] == 1:  # a generated token
            return h
        amount = 1.0 if gate is None else (h[:, -1:].float() @ gate).sigmoid()
        return h + (amount * vector).to(h.dtype)

    return hook


def hook_loop(model: Name, asked: Sequence[Asked], settings: Sequence[Setting], tokens: int) -> Callable[[], Done]:
    "One batched pass per setting. Its inputs are prepared once, untimed."
    hf, processor = loaded(model)
    inputs = [(batch, encode(model, batch)) for batch in batches(model, asked)]

    def answer(batch: Sequence[Asked], encoded: Any) -> list[Any]:
        if batch[0].letters:
            return chances(hf(**encoded, logits_to_keep=1, use_cache=False).logits[:, -1], batch)
        made = hf.generate(**encoded, max_new_tokens=tokens, do_sample=False)[:, encoded.input_ids.shape[1] :]
        return [text.strip() for text in processor.batch_decode(made, skip_special_tokens=True)]

    def timed() -> Done:
        output = []
        for setting in settings:
            with hf.get_decoder().layers[setting.layer].register_forward_hook(steering(setting, model.device)):
                output += [x for batch, encoded in inputs for x in answer(batch, encoded)]
        return Done(len(asked) * len(settings), output)

    return timed


def repeng(model: Name, asked: Sequence[Asked], settings: Sequence[Setting], tokens: int) -> Callable[[], Done]:
    "repeng has no gates, so it is given settings without."
    vars(np)["float_"] = np.float64  # it was written for NumPy 1
    from repeng import ControlModel, ControlVector

    hf, _ = loaded(model)
    inputs = [(batch, encode(model, batch)) for batch in batches(model, asked)]
    one_step = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}

    def timed() -> Done:
        output = []
        for setting in settings:
            control = ControlModel(hf, [setting.layer])
            try:
                control.set_control(ControlVector(hf.config.model_type, {setting.layer: setting.vector.numpy()}), 1.0)
                output += [p for b, x in inputs for p in chances(control.generate(**x, **one_step).logits[0], b)]
            finally:
                control.unwrap()
        return Done(len(asked) * len(settings), output)

    return timed


def lm_polygraph(model: Name, questions: Sequence[str], p_true: str, tokens: int) -> Callable[[], Done]:
    from lm_polygraph import WhiteboxModel
    from lm_polygraph.stat_calculators import EntropyCalculator, GreedyProbsCalculator, PromptCalculator

    hf, tokenizer = loaded(model)
    whitebox, judge = WhiteboxModel(hf, tokenizer, instruct=True), PromptCalculator()
    judge.prompt = p_true

    def timed() -> Done:
        output = []
        for batch in batches(model, questions):
            stats: dict[str, Any] = {"input_texts": batch}
            for calculator in (GreedyProbsCalculator(output_attentions=False), EntropyCalculator(), judge):
                stats |= calculator(stats, texts=batch, model=whitebox, max_new_tokens=tokens)
            for i, said in enumerate(stats["greedy_tokens"]):
                n = len(said) - (said[-1] == tokenizer.eos_token_id)  # drno's means leave the end token out
                output.append([np.mean(stats[name][i][:n]) for name in ("greedy_log_likelihoods", "entropy")])
        return Done(len(questions), output)

    return timed
