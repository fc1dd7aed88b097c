"""Released SAEs in their true file layouts: the right one loads, and a wrong or unsafe one stops with a message."""

import pickle
from pathlib import Path

import huggingface_hub
import pytest
import torch
from sae_lens.loading import pretrained_sae_loaders

from drno.app.presets import PRESETS, preset_study
from drno.app.study import Study
from drno.core.errors import DrnoError
from drno.core.model import Model
from drno.core.sae import directions, features, token_residuals
from drno.core.sae_releases import load_sae
from drno.core.tiny import tiny
from drno.mine import saes

LLAVA, QWEN = "sae_final_layer{}_8x_norm{}.pkl", "layer{}.sae.pt"
SCENES = {"data": "scenes", "validation": None, "test": None, "limit": 40, "max_new_tokens": 1}


def save(path, encoder, bias, decoder, centre):
    "Write features `relu(encoder @ x + bias)` and output `decoder @ features + centre` in the layout of `path`."
    llava = ["module.fc1.weight", "module.fc1.bias", "module.fc2.weight", "module.fc2.bias"]
    keys = llava if path.suffix == ".pkl" else ["W_enc", "b_enc", "W_dec", "b_dec"]
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(dict(zip(keys, (encoder, bias, decoder, centre), strict=True)), path)
    return path.parent


def random_weights(d_in=32, d_sae=256):
    rng = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=rng) for shape in [(d_sae, d_in), (d_sae,), (d_in, d_sae), (d_in,)]]


def fitted(h):
    "Weights that reconstruct inputs like `h` and no others: its main components, each clipped to its own range."
    centre, axes = h.mean(0), torch.linalg.svd(h - h.mean(0), full_matrices=False).Vh[:16]
    seen = h @ axes.T
    low, high = seen.min(0).values, seen.max(0).values
    rest = centre + axes.T @ (low - axes @ centre)
    dead = torch.zeros(224, h.shape[1])
    return torch.cat([axes, axes, dead]), -torch.cat([low, high, dead[:, 0]]), torch.cat([axes, -axes, dead]).T, rest


@pytest.fixture(scope="module")
def model():
    return Model(*tiny("llava_next"))


@pytest.fixture(scope="module")
def tokens(model):
    lab = Study("scenes", model, limit=40).lab
    return token_residuals(model, lab.queries(lab.mine), range(model.depth))


def start(model, folder, layer):
    return preset_study("llava-unk-vqa", model=model, sae=str(folder), layers=[layer], **SCENES)


def test_the_llava_release_is_found_by_its_presets_name_and_computes_what_its_layers_do(tmp_path, monkeypatch):
    encoder, bias, decoder, _ = weights = random_weights()
    save(tmp_path / "saes" / LLAVA.format(24, ""), *weights)
    names = [f"saes/{LLAVA.format(layer, '')}" for layer in (2, 24)]
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repository: names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repository, name: tmp_path / name)
    name, h = PRESETS["llava-unk-vqa"].settings.sae, random_weights()[0]
    sae = load_sae(name, 24, h)
    torch.testing.assert_close(torch.tensor(features(sae, h).toarray()), (h @ encoder.T + bias).relu())
    torch.testing.assert_close(directions(sae), torch.nn.functional.normalize(decoder.T))
    with pytest.raises(DrnoError, match=r"layer 20.*no file for that layer"):
        load_sae(name, 20, h)


@pytest.mark.parametrize("k", [50, 100])
def test_a_local_qwen_scope_file_keeps_the_k_that_its_folder_names(tmp_path, k):
    encoder, bias, *_ = weights = random_weights()
    h = random_weights()[0]
    sae = load_sae(save(tmp_path / f"SAE-Res-Qwen3.5-2B-Base-W32K-L0_{k}" / QWEN.format(15), *weights), 15, h)
    pre = h @ encoder.T + bias
    expected = pre.relu() * (pre >= pre.topk(k).values[:, -1:])
    torch.testing.assert_close(torch.tensor(features(sae, h).toarray()), expected)


def test_the_qwen_presets_name_leads_sae_lens_to_the_same_sae_as_a_local_copy(tmp_path, monkeypatch):
    folder, asked = save(tmp_path / "copy" / QWEN.format(18), *random_weights(4, 32768)), []

    def download(repo_id, filename, **_):
        asked.append(repo_id)
        return folder / filename

    monkeypatch.setattr(pretrained_sae_loaders, "hf_hub_download", download)
    monkeypatch.setitem(pretrained_sae_loaders.QWEN_SCOPE_MODEL_INFO, "Qwen3.5-2B-Base", ("a narrow Qwen", 4))
    h = random_weights(4, 8)[0]
    named, local = (load_sae(source, 18, h) for source in (PRESETS["qwen-maths"].settings.sae, folder))
    assert asked == ["Qwen/SAE-Res-Qwen3.5-2B-Base-W32K-L0_50"]
    torch.testing.assert_close(named(h), local(h))


@pytest.mark.parametrize("scale", ["raw", "unit norm", "unit entries"])
def test_the_input_scale_of_a_llava_file_is_found_from_real_activations(tmp_path, model, tokens, scale):
    h = tokens[5]
    norm = float(h.norm(dim=1).mean())
    factor = {"raw": 1, "unit norm": 1 / norm, "unit entries": 32**0.5 / norm}[scale]
    encoder, bias, *_ = weights = fitted(h * factor)
    sae = saes(start(model, save(tmp_path / LLAVA.format(5, norm), *weights), 5).lab)[5]
    torch.testing.assert_close(sae.encode(h), (h * factor @ encoder.T + bias).relu(), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", [LLAVA.format(1, 1.0), QWEN.format(1)])
@pytest.mark.parametrize("fault", ["layer", "scale", "model", "width"])
def test_an_sae_for_another_layer_scale_or_model_stops_the_preset(tmp_path, model, tokens, name, fault):
    start(model, save(tmp_path / name, *fitted(tokens[1])), 1)  # the same recipe, without the fault, is accepted
    weights = {"layer": fitted(tokens[5]), "scale": fitted(tokens[1] / 100), "width": random_weights(48)}
    save(tmp_path / name, *weights.get(fault, fitted(tokens[1])))
    cause = "size 48" if fault == "width" else "of the variance"
    with pytest.raises(DrnoError, match=f"does not fit layer 1 .*{cause}.*Check its model, layer and input scale"):
        start(Model(*tiny("llava_next", seed=1)) if fault == "model" else model, tmp_path, 1)


def test_a_folder_without_the_layer_says_so(tmp_path, model):
    with pytest.raises(DrnoError, match="no SAE for layer 2"):
        start(model, save(tmp_path / LLAVA.format(24, 1.0), *random_weights()), 2)


class Marker:
    "Unpickling it makes an empty file."

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", [LLAVA.format(1, 1.0), QWEN.format(1)])
@pytest.mark.parametrize("dump", [torch.save, lambda state, file: pickle.dump(state, file, 2)], ids=["torch", "pickle"])
def test_a_file_with_code_in_it_is_refused_without_running_it(tmp_path, name, dump):
    state = {"fc1.weight": Marker(marker := tmp_path / "ran")}
    with (tmp_path / name).open("wb") as file:
        dump(state, file)
    with pytest.raises(DrnoError, match="holds more than tensors"):
        load_sae(tmp_path, 1, torch.ones(4, 32))
    assert not marker.exists()
    pickle.loads(pickle.dumps(state))  # an ordinary load would have run it
    assert marker.exists()


def test_a_download_that_was_cut_short_is_named(tmp_path):
    save(path := tmp_path / QWEN.format(1), *random_weights())
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(DrnoError, match=rf"{path.name} is damaged"):
        load_sae(tmp_path, 1, torch.ones(4, 32))
