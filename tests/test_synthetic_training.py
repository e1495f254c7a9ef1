import numpy as np
import pytest
import torch

from benchmarks.toy_grid import saelens_error
from hipace_utils.errors import HipaceError
from hipace_utils.steps.synthetic import toy_saes
from hipace_utils.synthetic import readout, trainer
from hipace_utils.toy.generator import Cell
from hipace_utils.toy.runs import Recipe, Run

CPU = torch.device("cpu")
CELL = Cell(4, 0.5, 0.5)
SHORT = Recipe(steps=20)


def trained(architecture, recipe, cell=CELL):
    run = Run.draw(cell, 0, recipe)
    return run, next(trainer.train([run], architecture, recipe, CPU))


def test_the_batch_trains_as_saelens_does_one_by_one():
    recipe = Recipe(steps=40)
    run, ours = trained("topk", recipe)
    theirs = [saelens_error(run, budget, recipe) for budget in range(1, CELL.size + 1)]
    assert ours.error == pytest.approx(theirs, rel=1e-3)


@pytest.mark.parametrize("architecture", ["topk", "matryoshka", "archetypal"])
def test_a_run_depends_on_its_seed_and_not_on_its_neighbours(architecture):
    cells = [Cell(3, 0.5, 1), Cell(4, 0.3, 1), CELL, CELL]
    runs = [Run.draw(cell, seed, SHORT) for cell, seed in zip(cells, [0, 0, 0, 1], strict=True)]
    together = list(trainer.train(runs, architecture, SHORT, CPU))
    alone = trained(architecture, SHORT)[1]
    assert np.array_equal(alone.atoms, trained(architecture, SHORT)[1].atoms)
    assert together[2].atoms == pytest.approx(alone.atoms, abs=1e-4)
    assert together[3].atoms != pytest.approx(alone.atoms, abs=0.1)


def test_one_latent_fits_as_well_as_the_centroid_and_a_full_budget_fits_exactly():
    run, found = trained("topk", Recipe(steps=800))
    k = run.held_out.sum(-1)
    assert found.error[0] <= 1.05 * np.mean(0.25 * k * (1 - k / 4))
    assert found.error[-1] < 0.01
    assert np.linalg.norm(found.atoms, axis=-1) == pytest.approx(1, abs=1e-5)


def test_matryoshkas_first_atom_becomes_the_parent():
    run, found = trained("matryoshka", Recipe(steps=800))
    assert (found.atoms[:, 0] @ run.family.parent > 0.9).all()


@pytest.mark.parametrize("architecture", ["archetypal", "archetypal_sampled"])
def test_archetypal_atoms_never_subtract_a_child(architecture):
    run, found = trained(architecture, SHORT)
    b = readout.child_coordinates(found.atoms, run.family)
    assert b.min() > -1e-5
    assert b @ run.family.children == pytest.approx(found.atoms, abs=1e-5)


def test_the_hull_holds_the_shortest_distinct_training_samples():
    run = Run.draw(Cell(8, 0.5, 1), 0, SHORT)
    seen = {tuple(row) for row in run.batches.reshape(-1, 8) if row.any()}
    points = {tuple(row) for row in run.hull(sampled=False)}
    assert points <= seen
    assert sorted(map(sum, points)) == sorted(map(sum, seen))[:32]


def test_a_sweep_is_read_back_without_training(monkeypatch):
    arguments = [Cell(3, 0.5, 1), CELL], [0, 1], "topk", SHORT, "cpu"
    cold = toy_saes(*arguments)
    alone = trained("topk", SHORT)[1]
    monkeypatch.delattr(trainer, "train")
    warm = toy_saes(*arguments)
    assert warm.table().equals(cold.table())
    assert warm["error"][0, 1] == pytest.approx(alone.error, rel=1e-4)
    assert (warm["peak"][:, 0, 3] == 0).all()


def test_a_missing_device_or_architecture_is_named():
    with pytest.raises(HipaceError, match="cuda:99"):
        toy_saes([CELL], [0], "topk", SHORT, "cuda:99")
    with pytest.raises(HipaceError, match="Did you mean 'matryoshka'"):
        toy_saes([CELL], [0], "matrioshka", SHORT)
