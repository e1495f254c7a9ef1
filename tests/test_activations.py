"""Activations equal plain Transformers passes, read with PyTorch's own hooks."""

import gc
import os
import resource
import shutil
import warnings
import weakref
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import numpy as np
import psutil
import pytest
import torch
import transformers
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaTokenizer

from hipace_utils.errors import HipaceError
from hipace_utils.model.info import Site, holding_models, model_info, paper_model
from hipace_utils.model.loading import load_model
from hipace_utils.model.prompts import Reader, packs, tree_inputs, word_activations
from hipace_utils.model.tokenizer import Tokenizer, load_tokenizer, model_folder
from hipace_utils.settings import Runtime

CPU = Runtime("cpu", "float32", 1024)
WORDS = ["apple", "New York City", "crème brûlée", "<|endoftext|>", "apple pie", "007"]
TEMPLATES = ["I saw the {}", "This is a story about {}, they said"]
LONG = "".join(f"Word {n} has the first letter: W\n" for n in range(10)) + " {}"
IDS = torch.tensor([[5, 9, 11, 7, 30, 8]])
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 64}
WIDE_HEADS = {"head_dim": 16, "num_key_value_heads": 2, "intermediate_size": 48, "pad_token_id": 0}
ARCHITECTURES = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 48},
    "llama": WIDE_HEADS,
    "gemma2": WIDE_HEADS,
    "gemma3_text": WIDE_HEADS,
    "olmo2": WIDE_HEADS | {"head_dim": 8},
    "granite": WIDE_HEADS | {"head_dim": 8, "residual_multiplier": 0.3},
}


def llama_tokenizer(**options):
    """Llama 2's layout: it puts a space before every text."""
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e"), ("▁", "d"), ("▁d", "o"), ("▁do", "g")]
    tokens = ["<unk>", "<s>", "</s>", *"▁abcdefghijklmnopqrstuvwxyz", *map("".join, merges)]
    return LlamaTokenizer({token: n for n, token in enumerate(tokens)}, merges, **options)


def tiny(folder, architecture="llama", config=None, build=AutoModelForCausalLM.from_config):
    """A random model in `folder`, with no weight left at zero or one."""
    config = config or AutoConfig.for_model(architecture, **SHAPE, **ARCHITECTURES[architecture])
    model = build(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    llama_tokenizer().save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


def outputs(model, ids, names):
    """What the named modules return, or with `.input` are given, in a plain pass."""
    seen, hooks = {}, []
    for name in names:

        def keep(_, inputs, output, name=name):
            value = inputs if name.endswith(".input") else output
            seen[name] = value[0] if isinstance(value, tuple) else value

        module = model.base_model.get_submodule(name.removesuffix(".input"))
        hooks.append(module.register_forward_hook(keep))
    with torch.no_grad():
        model.base_model(ids)
    for hook in hooks:
        hook.remove()
    return [seen[name] for name in names]


def captured(source, hook, ids=IDS, runtime=CPU, **options):
    model = load_model(model_info(source), runtime)
    return model.capture(ids, [Site(model.info, hook, **options)])[0]


def assert_words_equal_plain_passes(model, sites, modules, templates=TEMPLATES, words=WORDS):
    folder = model_folder(model.info, weights=True)
    plain = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ours = np.stack(word_activations(model, words, templates, sites, 64))
    for t, template in enumerate(templates):
        for w, word in list(enumerate(words))[-len(WORDS) :]:
            text = template.split("{}")[0] + word
            ids = tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids
            ids = torch.tensor([[tokenizer.bos_token_id] * sites[0].bos + ids])
            theirs = torch.stack(outputs(plain, ids, modules))[:, 0, -1].numpy()
            errors = np.linalg.norm(ours[:, t, w] - theirs, axis=1)
            assert (errors < 1e-4 * np.linalg.norm(theirs, axis=1)).all()


def test_packed_prompts_equal_plain_passes_at_the_last_layer_and_the_mlp(pythia):
    hooks = {
        "blocks.3.hook_resid_post": "layers.3",
        "blocks.11.hook_resid_post": "layers.11",
        "blocks.6.hook_mlp_out": "layers.6.mlp",
    }
    sites = [Site(pythia.info, hook) for hook in hooks]
    assert Reader.of(
        pythia, pythia.tokenizer.encode([f"I saw {n}" for n in range(200)]), sites
    ).size
    assert_words_equal_plain_passes(pythia, sites, list(hooks.values()))


def test_a_long_template_runs_once_for_all_its_words(pythia):
    sites, counts = [Site(pythia.info, "blocks.0.hook_resid_post")], []
    words = [*map(str, range(400)), *WORDS]
    with pythia.hooked(sites[0], lambda x: counts.append(x[..., 0].numel())):
        assert_words_equal_plain_passes(pythia, sites, ["layers.0"], [LONG, TEMPLATES[0]], words)
    assert sum(counts) < 5 * len(words)


def test_a_sliding_window_model_with_bos_is_batched_plainly(tiny_gemma):
    model = load_model(model_info(tiny_gemma), CPU)
    sites = [Site(model.info, "blocks.1.hook_resid_post", bos=True)]
    assert not Reader.of(model, [list(range(n, n + 9)) for n in range(5)], sites).size
    assert_words_equal_plain_passes(model, sites, ["layers.1"], [LONG, *TEMPLATES])


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), min_size=1), st.integers(0, 20)
)
def test_each_prompts_last_token_sees_that_prompt_and_nothing_else(prompts, size):
    rebuilt = []
    for pack in packs(prompts, size):
        visible = tree_inputs([pack], torch.float32, "cpu")["attention_mask"][0, 0] == 0
        for end in pack.ends:
            seen = visible[end].nonzero().flatten().tolist()
            assert [pack.positions[node] for node in seen] == list(range(len(seen)))
            rebuilt.append([pack.tokens[node] for node in seen])
    assert rebuilt == prompts


def test_words_that_cannot_fit_under_a_memory_cap_are_refused_with_their_size(pythia):
    sites, before = [Site(pythia.info, pythia.info.hook(6))], resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**32, before[1]))
    try:
        with pytest.raises(HipaceError, match=r"3,200,000 prompts take 9\.8 GB"):
            word_activations(pythia, ["word"] * 100_000, TEMPLATES * 16, sites, 1024)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_hook_equals_a_plain_pass_by_name_and_on_a_loaded_model(architecture, tmp_path):
    plain = tiny(tmp_path, architecture)
    block, attention, projection, embedding = {
        "gpt2": ("h.1", "attn", "c_proj", "wte"),
        "gpt_neox": ("layers.1", "attention", "dense", "embed_in"),
    }.get(architecture, ("layers.1", "self_attn", "o_proj", "embed_tokens"))
    raw = [f"{block}.{name}" for name in (attention, "mlp", f"{attention}.{projection}.input")]
    raw += [f"{block}.input", block, embedding]
    expected = dict(zip(raw, outputs(plain, IDS, raw), strict=True))
    attended, mlp, z, before, after, embedded = expected.values()
    if architecture in ("gemma2", "gemma3_text", "olmo2"):
        norms = [f"{block}.post_{name}_layernorm" for name in ("attention", "feedforward")]
        attended, mlp = outputs(plain, IDS, norms)
        expected[f"model.{norms[1]}.output"] = mlp
    elif architecture == "granite":
        attended, mlp = 0.3 * attended, 0.3 * mlp
    expected |= {
        "hook_embed": embedded,
        "blocks.1.hook_resid_pre": before,
        "blocks.1.hook_attn_out": attended,
        "blocks.1.hook_resid_mid": before + attended,
        "blocks.1.hook_mlp_out": mlp,
        "blocks.1.hook_resid_post": after,
        "blocks.1.attn.hook_z": z,
        "blocks.1.attn.hook_z.2": z.unflatten(-1, (4, -1))[:, :, 2],
    }
    lacking = ["layers.1.nothing", "blocks.1.attn.hook_z.4"]
    if architecture == "gpt_neox":  # attention and the MLP run side by side
        lacking += ["blocks.1.hook_resid_mid"]
        del expected[lacking[-1]]
    for source in (tmp_path, plain):
        model = load_model(model_info(source), CPU)
        for hook, values in expected.items():
            site = Site(model.info, hook)
            torch.testing.assert_close(model.capture(IDS, [site])[0], values, msg=hook)
            assert site.width == values.shape[-1]
        for hook in lacking:
            with pytest.raises(HipaceError, match="has no hook"):
                model.capture(IDS, [Site(model.info, hook)])


def test_a_loaded_model_whose_modules_only_share_the_usual_names_is_refused(tmp_path):
    plain = tiny(tmp_path, config=AutoConfig.for_model("glm4", **SHAPE, **WIDE_HEADS))
    with pytest.raises(HipaceError, match="has no hook"):
        captured(plain, "blocks.1.hook_mlp_out")


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_centred_site_equals_transformer_lens_with_processed_weights(architecture, tmp_path):
    plain = tiny(tmp_path, architecture)
    bridge = TransformerBridge.boot_transformers(str(tmp_path), device="cpu")
    bridge.enable_compatibility_mode(disable_warnings=True)
    with torch.no_grad():
        theirs = bridge.run_with_cache(IDS)[1]
    for hook in ("blocks.1.hook_resid_pre", "blocks.1.attn.hook_z"):
        for source in (tmp_path, plain, bridge):
            ours = captured(source, hook, centred=True)
            torch.testing.assert_close(ours, theirs[hook].flatten(2), atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_5"])
def test_a_multimodal_model_is_read_as_text_and_installs_nothing(
    architecture, tmp_path, monkeypatch
):
    monkeypatch.setattr("subprocess.check_call", lambda *_: pytest.fail("A command was run."))
    text = SHAPE | WIDE_HEADS
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if architecture == "gemma3":
        vision |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    else:
        text |= {"layer_types": ["linear_attention", "full_attention"]}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        vision |= {"depth": 2, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model(architecture, text_config=text, vision_config=vision)
    build = transformers.AutoModelForImageTextToText
    tiny(tmp_path, config=config, build=build.from_config)
    whole = build.from_pretrained(tmp_path)
    prompt = torch.tensor(load_tokenizer(model_info(tmp_path)).encode(["the dog cat"]))
    (expected,) = outputs(whole, prompt, ["language_model.layers.1"])
    for source in (tmp_path, whole):
        model = load_model(model_info(source), CPU)
        sites = [Site(model.info, "language_model.layers.1")]
        (ours,) = word_activations(model, ["bird", "cat"], ["the dog {}"], sites, 64)
        np.testing.assert_allclose(ours[0, 1], expected[0, -1], atol=1e-4)


def state(model):
    return [
        (name, m.training, list(m._forward_hooks), list(m._forward_pre_hooks), set(vars(m)))
        for name, m in model.named_modules()
    ], [(id(weight), weight.requires_grad, weight.grad) for weight in model.parameters()]


@pytest.mark.parametrize("library", ["Transformers", "TransformerLens"])
def test_a_loaded_model_is_used_as_it_is_left_as_found_and_can_be_freed(library, tmp_path):
    model = tiny(tmp_path, "gpt2")
    (expected,) = outputs(model, IDS, ["h.1"])
    if library == "TransformerLens":
        model = TransformerBridge.boot_transformers(str(tmp_path), device="cpu")
    network, calls = getattr(model, "original_model", model), []
    model.train()(IDS)
    network.transformer.h[0].register_forward_hook(lambda *_, calls=calls: calls.append(1))
    before, random, info = state(network), torch.get_rng_state(), model_info(model)
    assert model_info(model) == info and not load_tokenizer(info).adds_bos
    calls.clear()
    site, ours = Site(info, "blocks.1.hook_resid_post"), load_model(info, CPU)
    torch.testing.assert_close(ours.capture(IDS, [site])[0], expected)
    assert Reader.of(ours, [[*range(20), n] for n in range(9)], [site]).skip == 20
    assert len(calls) > 1 and state(network) == before
    assert torch.equal(torch.get_rng_state(), random) and torch.is_grad_enabled()

    network.get_input_embeddings().weight.data[-1, -1] += 1
    assert model_info(model) != info
    with pytest.raises(HipaceError, match="has changed"):
        load_model(info, CPU)
    alive = weakref.ref(network)
    del model, network, ours
    gc.collect()
    assert alive() is None
    with pytest.raises(HipaceError, match="freed"):
        load_model(info, CPU)


def test_a_model_that_we_load_is_held_only_on_request_and_changes_nothing_else(tmp_path):
    tiny(tmp_path, "gpt2")
    info, random, filters = model_info(tmp_path), torch.get_rng_state(), list(warnings.filters)
    with holding_models():
        alive = weakref.ref(load_model(info, CPU).network)
        assert load_model(info, CPU).network is alive()
    gc.collect()
    assert alive() is None
    assert torch.equal(torch.get_rng_state(), random) and warnings.filters == filters
    assert transformers.logging.is_progress_bar_enabled()
    assert transformers.logging.set_tqdm_hook(None) is None


def test_weights_replaced_in_place_give_a_new_key_even_with_their_old_date(tmp_path):
    tiny(tmp_path / "first"), tiny(tmp_path / "second")
    file, before = tmp_path / "first" / "model.safetensors", model_info(tmp_path / "first")
    date = file.stat().st_mtime_ns
    file.touch()
    assert model_info(file.parent) == before
    shutil.copyfile(tmp_path / "second" / file.name, file)
    os.utime(file, ns=(date, date))
    assert model_info(file.parent) != before


@pytest.mark.parametrize(
    ("file", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-99], "Cannot load .* from"),
        (
            "model.safetensors",
            lambda data: data.replace(b"up_proj", b"no_proj"),
            "lack the weights",
        ),
        ("config.json", lambda data: data[:99], "config.json"),
        ("tokenizer.json", lambda data: data[:99], "tokenizer"),
    ],
)
def test_damaged_model_files_get_one_message(file, damage, cause, tmp_path):
    tiny(tmp_path)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(HipaceError, match=cause):
        load_model(model_info(tmp_path), CPU)


def test_an_object_that_is_no_language_model_is_refused():
    with pytest.raises(HipaceError, match="This Linear does not run"):
        model_info(torch.nn.Linear(2, 2))


def test_half_precision_is_refused_where_it_is_off_and_used_where_it_is_not(tmp_path):
    half, hook = Runtime("cpu", "bfloat16", 1024), "blocks.1.hook_resid_post"
    plain = tiny(tmp_path)
    (exact,) = outputs(plain, IDS, ["layers.1"])
    for source in (tmp_path, plain.bfloat16()):
        assert 1e-4 < (captured(source, hook, runtime=half) - exact).norm() / exact.norm() < 0.03
    name = "EleutherAI/pythia-70m"
    loaded = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    for source, cure in ((name, "dtype float32"), (loaded, "model.float")):
        with pytest.raises(HipaceError, match=rf"\d\d% off .* {cure}|\d\d% off .*`{cure}"):
            captured(source, "blocks.3.hook_resid_post", runtime=half)


def test_a_tokenizer_that_adds_its_own_space_still_has_one_token_words():
    inner = llama_tokenizer(add_bos_token=True)

    inner.backend_tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer = Tokenizer(inner, "llama")
    assert len(tokenizer.encode([" dog"])[0]) == 2
    assert tokenizer.is_one_token("dog") and not tokenizer.is_one_token("dogs")
    assert [tokenizer.last_piece(word) for word in ("dog", "dogs", "a dog")] == ["", "s", "dog"]
    assert tokenizer.decode(inner.convert_tokens_to_ids("▁dog")) == " dog"
    assert tokenizer.adds_bos and tokenizer.start(True) == [inner.bos_token_id]
    opening = "the dog and the cat " * 9
    expected = tokenizer.encode([f"{opening}dog", f"{opening}a cat"])
    assert tokenizer.encode_after(opening, ["dog", "a cat"]) == expected


def test_eos_opens_a_text_where_there_is_no_bos():
    inner = llama_tokenizer(bos_token=None)
    assert Tokenizer(inner, "qwen").start(True) == [inner.eos_token_id]
    assert not Tokenizer(inner, "qwen").adds_bos


@given(st.text(max_size=80), st.lists(st.text(max_size=9), min_size=1, max_size=4))
def test_a_shared_opening_does_not_change_a_words_tokens(text, words):
    tokenizer, opening = load_tokenizer(paper_model()), f"{text}{LONG[:60]}{text}"
    assert tokenizer.encode_after(opening, words) == tokenizer.encode([opening + w for w in words])


def test_half_a_character_is_refused_and_a_split_character_is_shown_whole():
    tokenizer = load_tokenizer(paper_model())
    assert not tokenizer.adds_bos and tokenizer.last_piece("a 🦒") == "🦒"
    with pytest.raises(HipaceError, match=r"dog\\ud800"):
        tokenizer.is_one_token("dog\ud800")


def test_a_connection_that_breaks_gets_one_message(monkeypatch, tmp_path):
    class CutShort(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{")

    with HTTPServer(("127.0.0.1", 0), CutShort) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        with pytest.raises(HipaceError, match="the download failed: peer closed"):
            model_info("someone/model")
        server.shutdown()
