"""Injections equal plain hooked passes, and leave the model as they found it."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy

from hipace_utils.errors import HipaceError
from hipace_utils.model.info import Site, model_info
from hipace_utils.model.loading import load_model
from hipace_utils.model.steering import Injector, divergence
from hipace_utils.settings import Runtime

TEXTS = ["The apple is a kind of", "The great white shark is a kind of"]


def load(name):
    return load_model(model_info(name), Runtime("cpu", "float32", 1024))


@pytest.fixture(scope="module")
def gpt2():
    return load("openai-community/gpt2")


@pytest.fixture(scope="module")
def gemma(tiny_gemma):
    return load(tiny_gemma)


def trial(model, variants=2, texts=TEXTS):
    shape = (len(texts), variants, model.info.d_model)
    offsets = 0.3 * np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    return model.tokenizer.encode(texts), offsets


def injected(model, hook, prompts, offsets, position=-1, tokens=None, batch_size=1024):
    injector = Injector(model, Site(model.info, hook), position, tokens)
    return torch.cat(list(injector.batches(prompts, offsets, batch_size)))


def hooked(model, hook, prompt, offset, position=-1):
    """One prompt and one edit, by TransformerLens alone."""

    def add(activation, hook):
        activation = activation.clone()
        activation[0, position] += torch.from_numpy(offset)
        return activation

    with torch.no_grad():
        return model.bridge.run_with_hooks(torch.tensor([prompt]), fwd_hooks=[(hook, add)])[0, -1]


def assert_equal_to_hooked(found, model, hook, prompts, offsets, position=-1):
    for logits, prompt, edits in zip(found, prompts, offsets, strict=True):
        expected = hooked(model, hook, prompt, edits[-1], position)
        torch.testing.assert_close(logits[-1], expected, atol=5e-3, rtol=0)
        assert (logits[-1] - logits[0]).abs().max() > 0.1


@pytest.mark.parametrize(
    ("name", "hook", "position"),
    [
        ("pythia", "blocks.6.hook_resid_post", -1),
        ("pythia", "blocks.6.hook_resid_post", -5),
        ("pythia", "blocks.11.hook_resid_post", -1),
        ("pythia", "blocks.6.hook_mlp_out", -1),
        ("gpt2", "blocks.6.hook_resid_post", -1),
        ("gpt2", "blocks.0.hook_resid_pre", -5),
    ],
)
def test_shared_work_gives_the_logits_of_run_with_hooks(request, name, hook, position):
    model = request.getfixturevalue(name)
    prompts, offsets = trial(model)
    found = Injector(model, Site(model.info, hook), position).shared(prompts, torch.tensor(offsets))
    assert_equal_to_hooked(found, model, hook, prompts, offsets, position)


def test_the_lower_layers_run_once_however_many_rows_the_variants_fill(pythia):
    hook = "blocks.6.hook_resid_post"
    prompts, offsets = trial(pythia, variants=30, texts=TEXTS[:1])
    injector, widths = Injector(pythia, Site(pythia.info, hook), -5), []
    assert injector.sharing_is_exact(prompts, torch.tensor(offsets[:, :2]))
    mlp = pythia.bridge.blocks[6].mlp
    with mlp.register_forward_hook(lambda module, inputs, out: widths.append(out.shape[:2])):
        found = injector.shared(prompts, torch.tensor(offsets))
    assert widths == [(1, len(prompts[0]))]
    assert_equal_to_hooked(found, pythia, hook, prompts, offsets, -5)


def test_strength_zero_changes_nothing(pythia):
    prompts, offsets = trial(pythia)
    offsets[:, 1] = 0
    found = injected(pythia, "blocks.9.hook_resid_post", prompts, offsets)
    for logits, prompt in zip(found, prompts, strict=True):
        untouched = pythia.bridge.original_model(torch.tensor([prompt])).logits[0, -1]
        torch.testing.assert_close(logits[1], untouched, atol=5e-3, rtol=0)


def test_an_edit_in_the_middle_of_a_block_joins_the_residual_stream(gpt2):
    prompts, offsets = trial(gpt2, texts=TEXTS[:1])
    found = injected(gpt2, "blocks.9.hook_resid_mid", prompts, offsets)

    def add(module, inputs, output):
        output[0][0, -1] += torch.from_numpy(offsets[0, 1])

    with gpt2.bridge.blocks[9].attn.register_forward_hook(add):
        expected = gpt2.bridge.original_model(torch.tensor(prompts)).logits[0, -1]
    torch.testing.assert_close(found[0, 1], expected, atol=5e-3, rtol=0)


def test_a_model_whose_window_sharing_would_ignore_gets_plain_passes(gemma):
    hook = "blocks.0.hook_resid_pre"
    prompts, offsets = trial(gemma)
    injector = Injector(gemma, Site(gemma.info, hook))
    assert not injector.sharing_is_exact(prompts, torch.tensor(offsets))
    assert_equal_to_hooked(injected(gemma, hook, prompts, offsets), gemma, hook, prompts, offsets)


@pytest.mark.parametrize("texts", [TEXTS, ["A dog is", "An apple is a"]], ids=["plain", "shared"])
def test_chosen_tokens_and_small_batches_give_the_same_logits(gemma, texts):
    hook, tokens = "blocks.0.hook_resid_pre", [900, 5, 31_000]
    prompts, offsets = trial(gemma, texts=texts)
    whole = injected(gemma, hook, prompts, offsets)
    assert_equal_to_hooked(whole, gemma, hook, prompts, offsets)
    some = injected(gemma, hook, prompts, offsets, tokens=tokens, batch_size=1)
    torch.testing.assert_close(some, whole[..., tokens], atol=1e-4, rtol=0)


def changes(model):
    """Every hook and every replaced method in the model."""
    return [
        (
            name,
            len(module._forward_hooks),
            len(module._forward_pre_hooks),
            vars(module).get("forward"),
        )
        for name, module in model.bridge.original_model.named_modules()
    ]


@pytest.mark.parametrize("route", ["shared", "plain"])
@pytest.mark.parametrize("failing_block", [None, 0, 1])
def test_no_hook_outlives_its_call_even_after_an_exception(gemma, route, failing_block):
    prompts, offsets = trial(gemma)
    ids = torch.tensor(prompts[:1])
    expected, before = gemma.bridge(ids), changes(gemma)
    run = getattr(Injector(gemma, Site(gemma.info, "blocks.0.hook_resid_post")), route)

    def interrupt(module, inputs):
        raise KeyboardInterrupt

    if failing_block is None:
        run(prompts, torch.tensor(offsets))
    else:
        mlp = gemma.bridge.blocks[failing_block].mlp
        with mlp.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            run(prompts, torch.tensor(offsets))
    assert changes(gemma) == before
    assert torch.equal(gemma.bridge(ids), expected)


def test_logits_that_are_not_finite_are_refused(gemma):
    prompts, offsets = trial(gemma)
    offsets[1, 1] = np.inf
    with pytest.raises(HipaceError, match="overflowed"):
        injected(gemma, "blocks.0.hook_resid_post", prompts, offsets)


@pytest.mark.parametrize("position", [0, -7])
def test_a_position_outside_a_prompt_is_refused(gemma, position):
    with pytest.raises(ValueError, match="not in every prompt"):
        injected(gemma, "blocks.0.hook_resid_post", *trial(gemma), position)


def test_the_divergence_is_scipys_from_the_first_variant():
    logits = np.random.default_rng(0).normal(size=(3, 4, 50))
    chances = softmax(logits, -1)
    expected = entropy(chances[:, :1], chances, axis=-1)
    np.testing.assert_allclose(divergence(torch.tensor(logits)), expected, atol=1e-12)
