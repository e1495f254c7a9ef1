from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from hipace_utils import hardware
from hipace_utils.model import corpus
from hipace_utils.model.info import Site, model_info
from hipace_utils.model.loading import load_model
from hipace_utils.model.prompts import ancestor_mask, packs
from hipace_utils.model.prompts import packing_is_exact, word_activations
from hipace_utils.model.corpus import Corpus
from hipace_utils.model.tokenizer import model_folder

WORDS = ["apple", "New York City", "crème brûlée", "<|endoftext|>", "apple pie", "007"]
TEMPLATES = ["I saw the {}", "This is a story about {}, they said"]


def plain_passes(info, modules, bos=False):
    """One Hugging Face pass a prompt, read with PyTorch's own hooks."""
    folder = model_folder(info, weights=True)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    seen = {name: [] for name in modules}
    for name in modules:
        model.get_submodule(name).register_forward_hook(
            lambda _, __, out, name=name: seen[name].append(out[0, -1].numpy())
        )
    for template in TEMPLATES:
        for word in WORDS:
            text = template.split("{}")[0] + word
            ids = tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids
            with torch.no_grad():
                model.base_model(torch.tensor([[tokenizer.bos_token_id] * bos + ids]))
    return np.array(list(seen.values())).reshape(len(modules), len(TEMPLATES), len(WORDS), -1)


def relative_errors(ours, theirs):
    return np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)


def test_packed_prompts_equal_plain_passes_at_the_last_layer_and_the_mlp(pythia):
    hooks = {
        "blocks.3.hook_resid_post": "gpt_neox.layers.3",
        "blocks.11.hook_resid_post": "gpt_neox.layers.11",
        "blocks.6.hook_mlp_out": "gpt_neox.layers.6.mlp",
    }
    sites = [Site(pythia.info, hook) for hook in hooks]
    expected = plain_passes(pythia.info, hooks.values())
    assert packing_is_exact(
        pythia, pythia.tokenizer.encode([f"I saw {n}" for n in range(200)]), sites
    )
    for batch_size in (64, 1024):
        ours = word_activations(pythia, WORDS, TEMPLATES, sites, batch_size)
        assert relative_errors(ours, expected).max() < 1e-4


def test_a_sliding_window_model_with_bos_is_batched_plainly(tiny_gemma, quick):
    model = load_model(model_info(str(tiny_gemma)), quick)
    sites = [Site(model.info, "blocks.1.hook_resid_post", bos=True)]
    assert not packing_is_exact(model, [list(range(n, n + 9)) for n in range(5)], sites)
    ours = word_activations(model, WORDS, TEMPLATES, sites, 1024)
    assert (
        relative_errors(ours, plain_passes(model.info, ["model.layers.1"], bos=True)).max() < 1e-4
    )


def test_a_centred_site_equals_transformer_lens_with_centred_weights(quick):
    from transformer_lens.model_bridge import TransformerBridge

    info = model_info("gpt2-small")
    hook = "blocks.2.hook_resid_pre"
    site = Site(info, hook, bos=True, centred=True)
    ours = word_activations(load_model(info, quick), ["apple"], ["I saw the {}"], [site], 1024)
    bridge = TransformerBridge.boot_transformers(
        str(model_folder(info, weights=True)), device="cpu"
    )
    bridge.enable_compatibility_mode(disable_warnings=True)
    tokens = bridge.to_tokens("I saw the apple", prepend_bos=True)
    theirs = bridge.run_with_cache(tokens, names_filter=hook)[1][hook][0, -1].numpy()
    assert relative_errors(ours[0, 0, 0], theirs) < 1e-4


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1), st.integers(0, 20)
)
def test_each_prompts_last_token_sees_that_prompt_and_nothing_else(prompts, size):
    rebuilt = []
    for pack in packs(prompts, size):
        visible = ancestor_mask([pack], torch.float32)[0, 0] == 0
        for end in pack.ends:
            seen = visible[end].nonzero().flatten().tolist()
            assert [pack.positions[node] for node in seen] == list(range(len(seen)))
            rebuilt.append([pack.tokens[node] for node in seen])
    assert rebuilt == prompts


def test_corpus_activations_are_within_a_hundredth_of_float32_without_outliers(pythia):
    contexts = list(islice(Corpus().contexts(pythia.tokenizer, False, True), 4, 8))
    site = Site(pythia.info, "blocks.9.hook_resid_post")
    ((ours,),) = corpus.corpus_activations(pythia, contexts, [site], 1024)
    exact = pythia.bridge.run_with_cache(torch.tensor(contexts), names_filter=site.hook)[1][
        site.hook
    ]
    exact = exact[corpus.ordinary_tokens(exact)]
    assert (ours - exact).norm() / exact.norm() < 0.01
    assert ours.norm(dim=1).max() < 6 * ours.norm(dim=1).median()
    assert 0.9 * 4 * 63 < len(ours) <= 4 * 63


def test_a_processor_without_bfloat16_keeps_float32(monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: False)
    layer, x = torch.nn.Linear(64, 64), torch.randn(8, 64)
    with torch.no_grad():
        expected = layer(x)
        with hardware.FastProducts(rounded=True):
            assert torch.allclose(layer(x), expected, atol=1e-5)


def test_held_out_and_training_text_share_no_context(pythia, tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"Line {n} is unique.\n" for n in range(3000)))
    text = Corpus(str(tmp_path / "text.txt"))
    held, rest = (
        {tuple(c) for c in text.contexts(pythia.tokenizer, False, h)} for h in (True, False)
    )
    assert not held & rest
    assert len(rest) / len(held) == pytest.approx(9, rel=0.05)
