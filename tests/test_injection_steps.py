"""The intervention tables, against single hooked passes of the real model."""

import numpy as np
import pytest
import torch

from hipace_utils.stats import unit
from hipace_utils.evaluation.directions import RANDOM
from hipace_utils.families.family import Family
from hipace_utils.model.info import Site
from hipace_utils.steps.injection import Interventions

FAMILIES = [
    Family("fruit", ("apple", "passion fruit"), "own"),
    Family("animal", ("dog", "cat"), "own"),
    Family("tool", ("hammer", "drill"), "own"),
]
HOOK = "blocks.9.hook_resid_post"
DIRECTIONS = {
    name: unit(np.random.default_rng(seed).standard_normal((6, 768), dtype=np.float32))
    for seed, name in enumerate(["first", RANDOM])
}


def last_logits(model, child, edit=lambda activation: None, bos=False):
    ids = model.tokenizer.start(bos) + model.tokenizer.encode([f"The {child} is a kind of"])[0]
    hooks = [(HOOK, lambda activation, hook: edit(activation[0]))]
    with torch.no_grad():
        return model.bridge.run_with_hooks(torch.tensor([ids]), fwd_hooks=hooks)[0, -1].double()


def fruit_margin(model, logits):
    (fruit,), (animal,), (tool,) = model.tokenizer.encode([" fruit", " animal", " tool"])
    return float(logits[fruit] - (logits[animal] + logits[tool]) / 2)


@pytest.mark.parametrize("bos", [False, True])
def test_an_injection_row_is_the_shift_and_divergence_of_one_hooked_pass(pythia, quick, bos):
    experiment = Interventions(Site(pythia.info, HOOK, bos), FAMILIES, quick).only([4, 1])
    table = experiment.inject(DIRECTIONS, [8, 0, -8], kl=bos)
    row = table.set_index(["child", "direction", "strength"]).loc["passion fruit", RANDOM, -8]

    def edit(activation):
        activation[-1] -= 8 * torch.from_numpy(DIRECTIONS[RANDOM][1])

    before = last_logits(pythia, "passion fruit", bos=bos)
    after = last_logits(pythia, "passion fruit", edit, bos)
    assert row["margin"] == pytest.approx(fruit_margin(pythia, before), abs=5e-3)
    assert row["margin"] + row["shift"] == pytest.approx(fruit_margin(pythia, after), abs=5e-3)
    assert abs(row["shift"]) > 0.05
    assert table[table.strength == 0]["shift"].abs().max() < 2e-3
    if bos:
        kl = before.softmax(0) @ (before.log_softmax(0) - after.log_softmax(0))
        assert row["kl"] == pytest.approx(float(kl), abs=1e-3)


def test_ablation_at_the_childs_token_sets_its_component_to_the_mean(pythia, quick):
    experiment = Interventions(Site(pythia.info, HOOK), FAMILIES, quick).only([1, 2])
    seen = []
    for child in ("passion fruit", "dog"):
        last_logits(pythia, child, lambda activation: seen.append(activation[-5].clone()))
    u = torch.nn.functional.normalize(seen[0] - seen[1], dim=0)
    directions = {**DIRECTIONS, "first": np.tile(u.numpy(), (6, 1))}
    table = experiment.ablate(directions, "child's token", matched="first")

    def edit(activation):
        activation[-5] = (seen[0] + seen[1]) / 2

    ablated, random = table[table.child == "passion fruit"].itertuples()
    expected = fruit_margin(pythia, last_logits(pythia, "passion fruit", edit))
    assert ablated.margin + ablated.shift == pytest.approx(expected, abs=5e-3)
    assert abs(ablated.shift) > 0.05
    half = float((seen[0] - seen[1]).norm()) / 2
    assert [ablated.length, random.length] == pytest.approx([half, half], rel=1e-3)


def test_the_next_tokens_are_the_models_likeliest_and_the_parent(pythia, quick):
    experiment = Interventions(Site(pythia.info, HOOK), FAMILIES, quick)
    table = experiment.next_tokens(2, {"edited": 30 * DIRECTIONS[RANDOM]}, top=3)
    unedited, edited = (table[table.edit == edit] for edit in ("unedited", "edited"))
    chances, best = last_logits(pythia, "dog").softmax(0).topk(3)
    assert list(unedited.token[:3]) == [pythia.tokenizer.decode(token) for token in best.tolist()]
    np.testing.assert_allclose(unedited.chance[:3], chances, rtol=1e-2)
    assert list(table[table.parent].token) == [" animal", " animal"]
    assert list(edited.token) != list(unedited.token)


def test_a_sample_keeps_every_family_and_follows_the_seed(pythia, quick):
    def sample(seed):
        settings = quick.model_copy(update={"seed": seed})
        return Interventions(Site(pythia.info, HOOK), FAMILIES, settings).sampled(1).prompts

    assert list(sample(0).family) == ["fruit", "animal", "tool"]
    assert sample(0).equals(sample(0))
    assert len({tuple(sample(seed).child) for seed in range(5)}) > 1
