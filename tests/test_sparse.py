import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hipace_utils.hardware import cpu_has
from hipace_utils.saes import kernels, sparse
from hipace_utils.saes.kernels import integer_limit, integer_product
from hipace_utils.saes.sparse import encode, sparse_decode, sparse_encode
from hipace_utils.saes.training import Conditioning


@pytest.fixture(params=["compiled", "as on a GPU"])
def unrounded(monkeypatch, request):
    monkeypatch.setattr(kernels, "integer_limit", lambda: 0)
    if request.param != "compiled":
        monkeypatch.setattr(sparse, "top_products", lambda x, w, k: encode(x @ w.T, k))
        monkeypatch.setattr(sparse._CpuDecode, "apply", sparse._weighted_sum)


def dense_code(x, encoder, budget):
    pre = x @ encoder.T
    return (pre * (pre >= pre.topk(budget).values[:, -1:])).relu()


@given(
    st.integers(0, 99),
    st.sampled_from([1, 16, 17, 100, 1000, 4099]),
    st.integers(1, 100),
    st.sampled_from([2, 50, 10**6]),
    st.floats(-1, 1),
)
def test_the_compiled_top_k_equals_pytorch_s_with_ties_and_few_positives(
    seed, width, budget, spread, shift
):
    torch.manual_seed(seed)
    budget = min(budget, width)
    scores = torch.randint(-spread, spread, (20, width), dtype=torch.int32) + int(shift * spread)
    steps = torch.randint(1, 3, (width,)) / 8
    values, indices = torch.zeros(20, budget), torch.zeros(20, budget, dtype=torch.int64)
    kernels.keep_largest(scores, steps, values, indices)
    expected = (scores * steps).topk(budget).values.relu()
    assert torch.equal(values.sort(descending=True).values, expected)
    spread_out = torch.zeros(20, width).scatter_add(1, indices, values)
    assert torch.equal(spread_out, scores * steps * (spread_out > 0))


def test_sparse_gradients_equal_dense_autograd(unrounded):
    torch.manual_seed(0)
    x = torch.randn(50, 16)
    encoder, decoder = (torch.randn(512, 16, requires_grad=True) for _ in range(2))
    ours = sparse_decode(sparse_encode(x, encoder, 4), decoder)
    theirs = dense_code(x, encoder, 4) @ decoder
    torch.testing.assert_close(ours, theirs)
    gradients = [
        torch.autograd.grad((y - x).square().sum(), [encoder, decoder]) for y in (ours, theirs)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-2)


@pytest.mark.skipif(not integer_limit(), reason="this processor trains in float32")
@pytest.mark.parametrize("shape", [(1, 1, 1), (33, 784, 100), (128, 19, 257)])
@pytest.mark.parametrize("hidden", [None, "avx512_vnni"])
def test_the_integer_product_is_exact_up_to_its_limit(shape, hidden, monkeypatch):
    monkeypatch.setattr(kernels, "cpu_has", lambda name: name != hidden and cpu_has(name))
    torch.manual_seed(0)
    rows, size, width = shape
    x = (torch.randint(-1, 2, (rows, size)) * integer_limit()).to(torch.int8)
    weight = (torch.randint(-1, 2, (width, size)) * 127).to(torch.int8)
    x[0], weight[0] = integer_limit(), 127
    assert torch.equal(integer_product(weight)(x).double(), x.double() @ weight.double().T)


def test_the_rounded_encoder_finds_nearly_the_same_code():
    torch.manual_seed(0)
    x, encoder = torch.randn(200, 256), torch.randn(2048, 256) * (0.5 + torch.rand(2048, 1))
    code, exact = sparse_encode(x, encoder, 16), dense_code(x, encoder, 16)
    rounded = torch.zeros(200, 2048).scatter(1, code.indices, code.values)
    both = (rounded > 0) & (exact > 0)
    assert both.sum() > 0.95 * 200 * 16
    torch.testing.assert_close(rounded[both], exact[both], rtol=0.04, atol=0)


def test_folded_weights_act_on_raw_activations_as_the_trained_ones_act_on_the_views():
    torch.manual_seed(0)
    x = torch.randn(500, 12) * torch.linspace(1, 2, 12).index_fill(0, torch.tensor(3), 30) + 5
    conditioning = Conditioning(x, whitening=0.75)
    targets, inputs = conditioning.views(x)
    variances = torch.linalg.eigvalsh(targets.T.cov()).numpy()
    assert variances.sum() == pytest.approx(1, rel=1e-3)
    assert variances[-1] == pytest.approx(variances[-2], rel=1e-3)

    encoder, offset = torch.randn(7, inputs.shape[1]), torch.randn(12)
    raw_encoder, decoder, centre, bias = conditioning.fold(encoder, targets - offset, offset)
    torch.testing.assert_close(decoder + centre, x, rtol=0, atol=1e-3)
    raw = (x - centre) @ raw_encoder.T + bias
    torch.testing.assert_close(raw, inputs @ encoder.T, rtol=0, atol=0.05)


def test_the_compiled_loops_leave_the_numbers_of_threads_as_they_were():
    script = (
        "import numba, torch; from hipace_utils.saes.sparse import sparse_encode;"
        "sparse_encode(torch.ones(4, 4), torch.ones(4, 4), 1);"
        "print(torch.get_num_threads(), numba.get_num_threads())"
    )
    env = {**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "2"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env).split() == [b"1", b"2"]
