import pytest
import torch
from plain import close, inputs, one_by_one, placed, sample_items

from drno.core import passes, store
from drno.core.errors import DrnoError
from drno.core.hooks import Push
from drno.core.model import Model, blocks
from drno.core.passes import Job, residuals, run
from drno.core.prompts import Prompt
from drno.core.queries import Query, chat, query, token_ids
from drno.core.tiny import ARCHITECTURES

VECTOR = torch.randn(32, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=ARCHITECTURES)
def model(request):
    return Model(*placed(request.param, depth=4))


@pytest.fixture
def queries(model):
    return [query(model, item, Prompt()) for item in sample_items(model.sees)]


@pytest.fixture(autouse=True)
def no_store():
    with store.unstored():
        yield


def test_activations_equal_a_plain_loop(model, queries):
    ours = residuals(model, [Job(q) for q in queries], range(model.depth))
    close(ours, torch.stack([one_by_one(model, q)[0] for q in queries]))
    close(residuals(model, [Job(q) for q in queries], [1]), ours[:, [1]])


def test_steered_logits_equal_a_plain_loop(model, queries):
    cases = [(q, layer, a) for i, q in enumerate(queries) for layer, a in [(0, 1.0), (2, 0.5 * i), (3, -1.0)]]
    results = run(model, [Job(q, (Push(layer, VECTOR, a),)) for q, layer, a in cases])
    for (q, layer, a), result in zip(cases, results, strict=True):
        close(result["watched"], one_by_one(model, q, layer, a * VECTOR)[1][0, list(q.watch)])


def test_replies_are_steered_on_the_prompt_only_and_scored_like_a_plain_loop(model, queries):
    results = run(model, [Job(q, (Push(1, VECTOR, i % 2),), new_tokens=5) for i, q in enumerate(queries)])
    for i, (q, result) in enumerate(zip(queries, results, strict=True)):
        _, steps, text = one_by_one(model, q, 1, i % 2 * VECTOR, new_tokens=5)
        assert result["text"] == text or not result["truncated"]
        if result["truncated"]:
            p = steps.softmax(-1)
            expected = [p.amax(-1).log().mean(), -(p * p.log()).sum(-1).mean(), p.amax(-1).mean()]
            close([result[name] for name in ("logprob", "entropy", "msp")], torch.stack(expected))


def test_results_ignore_batch_size_order_padding_side_and_generation_settings(model, queries, monkeypatch):
    jobs = [Job(q, new_tokens=4, seed=seed) for q in queries for seed in (None, 7)]
    first = run(model, jobs)
    monkeypatch.setattr(model, "batch_tokens", 20)
    monkeypatch.setattr(model.tokenizer, "padding_side", "left")
    monkeypatch.setattr(model.hf.generation_config, "repetition_penalty", 5.0)
    for a, b in zip(first, run(model, jobs[::-1])[::-1], strict=True):
        assert a["text"] == b["text"]
        close(a["watched"], b["watched"])


def test_a_prompt_has_one_bos(model, queries):
    assert {token_ids(model, q).count(model.tokenizer.bos_token_id) for q in queries} == {1}


def state(hf):
    modules = [(set(vars(m)), m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in hf.modules()]
    return modules, hf.get_decoder().config._attn_implementation, [p.grad for p in hf.parameters()]


def test_the_model_is_as_it_was_after_an_interrupt(model, queries):
    def interrupt(*_):
        raise KeyboardInterrupt

    model.hf.train()
    with blocks(model.hf)[2].register_forward_hook(interrupt):
        before = state(model.hf)
        with pytest.raises(KeyboardInterrupt):
            run(model, [Job(q, (Push(1, VECTOR),)) for q in queries])
        assert state(model.hf) == before
    model.hf.eval()


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "idefics3", "llava_next", "qwen3_5_text"])
def test_activations_equal_the_transformer_lens_bridge(architecture):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    model = Model(*placed(architecture, depth=4))
    asked = query(model, sample_items(model.sees)[0], Prompt())
    ours, encoded = residuals(model, [Job(asked)], range(4))[0], dict(inputs(model, asked))
    bridge = build_bridge_from_module(model.hf, type(model.hf).__name__, hf_config=model.hf.config)
    _, cache = bridge.run_with_cache(encoded.pop("input_ids"), **encoded)
    close(ours, torch.stack([cache[f"blocks.{layer}.hook_resid_post"][0, -1] for layer in range(4)]))


def test_bfloat16_kernels_stay_near_float32():
    hf, tokenizer = placed("llama")
    exact, rough = Model(hf, tokenizer), Model(placed("llama")[0].bfloat16(), tokenizer)
    jobs = [Job(query(exact, item, Prompt())) for item in sample_items(False)]
    a, b = (residuals(m, jobs, [3]).float() for m in (exact, rough))
    assert torch.cosine_similarity(a, b, dim=-1).min() > 0.99


def test_special_tokens_in_a_question_stay_text():
    model = Model(*placed("idefics3"))
    picture = sample_items(True)[0].image
    asked = Query(chat(model, "Is <image> or </s> in {0} {x} 这张图?", picture), picture)
    ids = token_ids(model, asked)
    assert (ids.count(3), ids.count(2), model.tokenizer.decode(ids)) == (1, 1, asked.text)
    assert len(run(model, [Job(asked)])) == 1


def test_a_prompt_beyond_the_window_is_refused():
    model = Model(*placed("llama"))
    with pytest.raises(DrnoError, match="context window of 2,048"):
        run(model, [Job(Query(chat(model, "the " * 3000)))])


def test_non_finite_activations_are_explained():
    hf, tokenizer = placed("llama")
    blocks(hf)[1].mlp.down_proj.weight.data[0, 0] = torch.inf
    model = Model(hf, tokenizer)
    with pytest.raises(DrnoError, match="non-finite"):
        run(model, [Job(Query(chat(model, "Where?")))])


def test_progress_is_told_pack_by_pack_and_adds_up():
    model, ticks = Model(*placed("llama")), []
    model.batch_tokens, asked = 64, [query(model, item, Prompt()) for item in sample_items(False)]
    jobs = [Job(q, (Push(1, VECTOR, amount),)) for q in asked for amount in (1.0, 2.0)] + [Job(q) for q in asked]
    passes.compute(model, jobs, ticks.append)
    assert sum(ticks) == len(jobs) and max(ticks) < len(asked)


def test_running_out_of_memory_shrinks_the_batch(monkeypatch):
    model = Model(*placed("llama"))
    jobs = [Job(query(model, item, Prompt())) for item in sample_items(False)]
    expected, through = run(model, jobs), passes.through

    def cramped(hf, pack, **settings):
        if len(pack.rows) > 2:
            raise torch.OutOfMemoryError
        return through(hf, pack, **settings)

    monkeypatch.setattr(passes, "through", cramped)
    close([r["watched"] for r in run(model, jobs)], [r["watched"] for r in expected])
    assert model.batch_tokens < 1024
