import json

import numpy as np
import pytest
import sae_lens
import torch
from safetensors.torch import load_file, save_file
from sparsify import SparseCoder, SparseCoderConfig

from hipace_utils.errors import HipaceError
from hipace_utils.settings import Settings
from hipace_utils.saes.locating import checked_dictionaries, load_dictionary

HOOK = "blocks.6.hook_resid_post"
X = torch.randn(40, 768, generator=torch.Generator().manual_seed(0)) + 0.3


def randomised(module):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return module


def saelens_sae(kind, d_in=768, metadata=None, **options):
    described = {"model_name": "pythia-160m", "hook_name": HOOK, **(metadata or {})}
    config = getattr(sae_lens, f"{kind}Config")(
        d_in=d_in, d_sae=96, metadata=sae_lens.saes.sae.SAEMetadata(**described), **options
    )
    return randomised(getattr(sae_lens, kind)(config))


def sparsify_folder(folder, **options):
    coder = randomised(SparseCoder(768, SparseCoderConfig(num_latents=96, k=8, **options)))
    coder.save_to_disk(folder)
    return coder


def assert_same_code(dictionary, expected):
    assert expected.count_nonzero() > 0
    np.testing.assert_allclose(
        dictionary.encode(X.numpy()).toarray(), expected.detach(), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("StandardSAE", {"apply_b_dec_to_input": False}),
        ("StandardSAE", {"normalize_activations": "constant_norm_rescale"}),
        ("GatedSAE", {}),
        ("JumpReLUSAE", {}),
        ("TopKSAE", {"k": 8, "normalize_activations": "layer_norm"}),
    ],
)
def test_saelens_saes_encode_as_their_library_does(tmp_path, kind, options):
    sae = saelens_sae(kind, **options)
    sae.save_model(tmp_path)
    for source in (tmp_path, sae):
        assert_same_code(load_dictionary(source, Settings()), sae.encode(X) * sae.W_dec.norm(dim=1))


def test_an_sae_that_scales_by_its_decoder_norm_is_not_scaled_twice():
    sae = saelens_sae("TopKSAE", k=8, rescale_acts_by_decoder_norm=True)
    dictionary = load_dictionary(sae, Settings())
    rebuilt = dictionary.encode(X.numpy()) @ dictionary.atoms + sae.b_dec.detach().numpy()
    np.testing.assert_allclose(rebuilt, sae(X).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("BatchTopKTrainingSAE", {}),
        ("MatryoshkaBatchTopKTrainingSAE", {"matryoshka_widths": [16, 96]}),
    ],
)
def test_training_objects_and_their_checkpoints_take_their_inference_form(tmp_path, kind, options):
    sae = saelens_sae(kind, k=8, **options)
    sae.topk_threshold.fill_(2.0)
    sae.save_inference_model(tmp_path / "inference")
    sae.save_model(tmp_path / "checkpoint")
    theirs = sae_lens.SAE.load_from_disk(tmp_path / "inference")
    for source in (sae, tmp_path / "checkpoint", tmp_path / "inference"):
        assert_same_code(
            load_dictionary(source, Settings()), theirs.encode(X) * theirs.W_dec.norm(dim=1)
        )


def test_a_sparsify_checkpoint_encodes_as_sparsify_does_and_has_no_bos(tmp_path):
    coder = sparsify_folder(tmp_path / "layers.4.mlp")
    (tmp_path / "config.json").write_text(json.dumps({"model": "EleutherAI/pythia-160m"}))
    dictionary = load_dictionary(tmp_path / "layers.4.mlp", Settings())
    values, indices, _ = coder.encode(X)
    assert_same_code(
        dictionary, torch.zeros(40, 96).scatter(1, indices, values) * coder.W_dec.norm(dim=1)
    )
    assert (dictionary.site.hook, dictionary.site.bos, dictionary.budget) == (
        "blocks.4.hook_mlp_out",
        False,
        8,
    )


def test_an_saes_own_preprocessing_is_honoured():
    metadata = {
        "prepend_bos": True,
        "model_from_pretrained_kwargs": {"center_writing_weights": True},
    }
    with pytest.warns(UserWarning):
        sae = saelens_sae("StandardSAE", metadata=metadata)
    site = load_dictionary(sae, Settings()).site
    assert (site.model.name, site.bos, site.centred) == ("EleutherAI/pythia-160m", True, True)


def test_hook_rescues_a_renamed_folder(tmp_path):
    sparsify_folder(tmp_path / "best")
    with pytest.raises(HipaceError, match="--hook"):
        load_dictionary(tmp_path / "best", Settings())
    assert load_dictionary(tmp_path / "best", Settings(hook=HOOK)).site.layer == 6


def truncated(folder):
    saelens_sae("StandardSAE").save_model(folder)
    weights = folder / "sae_weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])


def with_nan(folder):
    saelens_sae("StandardSAE").save_model(folder)
    weights = {k: v.clone() for k, v in load_file(folder / "sae_weights.safetensors").items()}
    weights["W_dec"][3, 3] = float("nan")
    save_file(weights, folder / "sae_weights.safetensors")


def pickled(folder):
    folder.mkdir()
    (folder / "cfg.json").write_text("{}")
    torch.save({}, folder / "sae.pt")


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (truncated, "truncated"),
        (with_nan, "W_dec holds NaN"),
        (pickled, "Pickled weights are not read"),
        (lambda f: saelens_sae("StandardSAE", d_in=512).save_model(f), "512 dimensions.*768"),
        (
            lambda f: saelens_sae("Transcoder", d_out=768, apply_b_dec_to_input=False).save_model(
                f
            ),
            "transcoder",
        ),
        (lambda f: sparsify_folder(f, transcode=True), "transcoder"),
        (
            lambda f: saelens_sae(
                "GatedSAE", metadata={"hook_name": "blocks.12.hook_mlp_out"}
            ).save_model(f),
            "0 to 11",
        ),
        (lambda f: None, "no such folder"),
    ],
)
def test_an_unusable_sae_is_refused_with_the_cause(tmp_path, write, cause):
    write(tmp_path / "layers.6")
    with pytest.raises(HipaceError, match=cause):
        load_dictionary(tmp_path / "layers.6", Settings())


def test_an_unknown_release_is_refused_with_a_suggestion():
    with pytest.raises(HipaceError, match="Did you mean 'gpt2-small-res-jb'"):
        load_dictionary("gpt2-small-res-jbb:blocks.0.hook_resid_pre", Settings())


def test_an_sae_on_the_wrong_hook_is_refused_and_the_right_hook_is_named(quick_saes, tmp_path):
    quick_saes[11].save(tmp_path)
    wrong = Settings(preset="quick", dictionary=str(tmp_path), hook="blocks.3.hook_resid_post")
    with pytest.raises(HipaceError, match=r"does not fit.*Try --hook blocks\.11\.hook_resid_post"):
        checked_dictionaries(wrong)
