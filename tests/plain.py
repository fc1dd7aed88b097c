"""The slow, obvious way to run a model, which every fast path must equal."""

import torch
from PIL import Image

from drno.core.items import Item
from drno.core.model import best_device, blocks
from drno.core.pictures import Picture
from drno.core.tiny import tiny


def placed(architecture, **settings):
    "A tiny model on the GPU, if there is one, and its processor."
    hf, processor = tiny(architecture, **settings)
    return hf.to(best_device()), processor


def sample_items(images, options=("red", "green", "blue")):
    pictures = [Picture.of(Image.effect_mandelbrot((40 + 20 * i, 30), (-2, -1, i, 1), 9)) for i in range(2)]
    questions = ["What colour is the circle?", "What colour is the square on the left?", "Where?"]
    return [
        Item(f"{i}-{j}", question, j % 2 == 0, ("red",), options, context="A red circle. " * i, image=picture)
        for i, picture in enumerate([*pictures, None] if images else [None] * 3)
        for j, question in enumerate(questions)
    ]


def inputs(model, query):
    settings = {"return_tensors": "pt", "add_special_tokens": not model.processor.chat_template}
    if query.image:
        settings |= {"images": [query.image.open()], **model.image_settings}
    return (model.processor if query.image else model.tokenizer)(text=query.text, **settings).to(model.hf.device)


@torch.no_grad()
def one_by_one(model, query, layer=0, vector=None, new_tokens=0):
    "Decision-token residuals, logits and the greedy reply, adding `vector` on the prompt. No cache, no batch."
    hf, encoded, seen = model.hf, dict(inputs(model, query)), []
    length = encoded["input_ids"].shape[1]

    def add(_, __, h):
        return torch.cat([h[:, :length] + vector.to(h), h[:, length:]], 1)

    handles = [] if vector is None else [blocks(hf)[layer].register_forward_hook(add)]
    handles += [b.register_forward_hook(lambda _, __, h: seen.append(h[0, length - 1])) for b in blocks(hf)]
    steps = []
    for _ in range(max(new_tokens, 1)):
        if hasattr(hf.base_model, "rope_deltas"):
            hf.base_model.rope_deltas = None
        steps.append(hf(**encoded, use_cache=False).logits[0, -1])
        if (token := int(steps[-1].argmax())) == model.tokenizer.eos_token_id:
            break
        for name, value in {"input_ids": token, "attention_mask": 1, "mm_token_type_ids": 0}.items():
            if name in encoded:
                encoded[name] = torch.nn.functional.pad(encoded[name], (0, 1), value=value)
    for handle in handles:
        handle.remove()
    text = model.tokenizer.decode(encoded["input_ids"][0, length:], skip_special_tokens=True)
    return torch.stack(seen[: model.depth]), torch.stack(steps), text


def close(a, b):
    torch.testing.assert_close(*(torch.as_tensor(x).float().cpu() for x in (a, b)), atol=5e-4, rtol=5e-4)
