import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hipace_utils.saes.sparse import archetypal_atoms, encode, loss


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def dense(code, width):
    zeros = code.values.new_zeros(*code.values.shape[:-1], width)
    return zeros.scatter(-1, code.indices.expand_as(code.values), code.values)


def by_sorting(pre, budget):
    ranks = pre.argsort(-1, descending=True).argsort(-1)
    return torch.where((ranks < budget) & (pre > 0), pre, 0)


@given(st.integers(0, 99), st.sampled_from([7, 32, 256, 1024]), st.integers(1, 7))
def test_encoding_keeps_the_largest_positive_pre_activations(seed, width, budget):
    pre = normal(seed, 2, 5, width)
    assert torch.equal(dense(encode(pre, budget), width), by_sorting(pre, budget))


@given(st.integers(0, 99), st.integers(1, 12), st.floats(-2, 3))
def test_each_model_of_a_batch_gets_its_own_budget_and_gradient(seed, width, offset):
    pre = (normal(seed, width, 6, width) + offset).requires_grad_()
    budgets = torch.arange(1, width + 1).view(-1, 1, 1)
    values, expected = dense(encode(pre, budgets), width), by_sorting(pre, budgets)
    assert torch.equal(values, expected)
    assert torch.equal(torch.autograd.grad(values.sum(), pre)[0], (expected > 0).double())


def test_ties_never_exceed_the_budget():
    code = encode(torch.tensor([[[3.0, 2.0, 2.0, 1.0]]]), torch.tensor([[[2]]]))
    assert code.values.tolist() == [[[3, 0, 0, 0]]]


@pytest.mark.parametrize("budget", [3, torch.tensor([[3]])])
@pytest.mark.parametrize("prefixes", [(), (1,), (2, 5)])
def test_the_loss_adds_the_error_of_each_prefix(budget, prefixes):
    x, pre, atoms = normal(0, 9, 4), normal(1, 9, 8), normal(2, 8, 4)
    z = by_sorting(pre, 3)
    expected = sum((z[:, :n] @ atoms[:n] - x).square().sum() / 9 for n in (*prefixes, 8))
    ours = loss(x, encode(pre, budget), lambda code: dense(code, 8) @ atoms, prefixes)
    assert ours.item() == pytest.approx(expected.item())


@given(st.integers(0, 99), st.floats(0, 3))
def test_archetypal_atoms_stay_within_the_bound_of_the_hull(seed, bound):
    mixing, points, relaxation = normal(seed, 6, 4), normal(100, 4, 5), normal(seed + 1, 6, 5)
    strict = archetypal_atoms(mixing, points, relaxation, 0.0)
    weights = np.linalg.lstsq(points.numpy().T, strict.numpy().T)[0].T
    assert np.allclose(weights @ points.numpy(), strict.numpy())
    assert (weights > 0).all()
    assert np.allclose(weights.sum(-1), 1)
    moved = (archetypal_atoms(mixing, points, relaxation, bound) - strict).norm(dim=-1)
    assert torch.allclose(moved, relaxation.norm(dim=-1).clamp_max(bound))
