"""Small SAEs and models, written by the real libraries, for the tests of loading."""

import json
import warnings

import numpy as np
import sae_lens
import torch
from sparsify import SparseCoder, SparseCoderConfig

HOOK = "blocks.6.hook_resid_post"
X = torch.randn(40, 768, generator=torch.Generator().manual_seed(0)) + 0.3


def randomised(module):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    return module


def saelens_sae(kind="StandardSAE", metadata=None, subclass=None, d_in=768, **options):
    described = {"model_name": "pythia-160m", "hook_name": HOOK, **(metadata or {})}
    config = getattr(sae_lens, f"{kind}Config")(
        d_in=d_in, d_sae=96, metadata=sae_lens.saes.sae.SAEMetadata(**described), **options
    )
    with warnings.catch_warnings(action="ignore"):
        return randomised((subclass or getattr(sae_lens, kind))(config))


def sparsify_folder(folder, d_in=768, run=None, **options):
    config = SparseCoderConfig(**{"num_latents": 96, "k": 8, **options})
    coder = randomised(SparseCoder(d_in, config))
    coder.save_to_disk(folder)
    if run:
        (folder.parent / "config.json").write_text(json.dumps(run))
    return coder


def edit_json(file, **fields):
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def assert_same_code(dictionary, expected, x=X):
    assert expected.count_nonzero() > 0
    found = dictionary.encode(x.numpy()).toarray()
    np.testing.assert_allclose(found, expected.detach(), atol=2e-4, rtol=2e-4)


def fvu(rebuilt, x=X):
    return ((rebuilt - x).square().sum() / (x - x.mean(0)).square().sum()).item()
