import pytest
import torch

from outlast.models.rounding import round_keeping_update

BF16, FP16 = torch.bfloat16, torch.float16


def normal(seed, std, count=600_001):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed)) * std


def kept(stored, start, update):
    return float((stored.float() - start) @ update / (update @ update))


@pytest.mark.parametrize(("began_in", "dtype"), [(BF16, BF16), (BF16, FP16), (FP16, FP16), (FP16, BF16)], ids=str)
@pytest.mark.parametrize("size", [1e-5, 1e-4, 1e-3, 1e-2])
def test_an_update_of_any_size_is_kept(began_in, dtype, size):
    start, update = normal(0, 0.1).to(began_in).float(), normal(1, size)
    assert kept(round_keeping_update("it", start + update, dtype), start, update) == pytest.approx(1, abs=0.05)


def test_rounding_twice_keeps_the_update():
    start, update = normal(0, 0.1).to(BF16).float(), normal(1, 1e-5)
    twice = round_keeping_update("it", round_keeping_update("it", start + update, FP16), BF16)
    assert kept((start + update).to(BF16), start, update) < 0.2
    assert kept(twice, start, update) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("stored", [torch.float32, BF16, FP16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, BF16, FP16], ids=str)
def test_weights_that_have_no_update_to_lose_take_the_nearest_values(stored, dtype):
    weights = normal(0, 0.1).to(stored)
    for given in (weights, weights.float()):
        assert torch.equal(round_keeping_update("it", given, dtype), weights.to(dtype))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_each_weight_takes_one_of_its_two_neighbours(dtype):
    odd = torch.tensor([0, 1e-7, -1e-7, 1 - 1e-4, -1 + 1e-4, 65504, torch.inf, -torch.inf, torch.nan])
    exact = torch.cat([normal(0, 0.1, 10_000).to(dtype).float() + normal(1, 1e-6, 10_000), odd])
    found, nearest = round_keeping_update("it", exact, dtype), exact.to(dtype)
    other = torch.nextafter(nearest, torch.where(exact > nearest, torch.inf, -torch.inf).to(dtype))
    is_nearest = (found == nearest) | (found.isnan() & exact.isnan())
    assert (is_nearest | ((found == other) & (exact != nearest))).all() and not is_nearest.all()


def test_the_result_depends_on_the_name_and_the_numbers_alone():
    exact = (normal(0, 0.1).to(BF16).float() + normal(1, 1e-5))[1:].view(600, -1)
    first, threads = round_keeping_update("it", exact, BF16), torch.get_num_threads()
    torch.manual_seed(5)
    state = torch.get_rng_state()
    torch.set_num_threads(threads + 1)
    try:
        assert torch.equal(round_keeping_update("it", exact.T.contiguous().T, BF16), first)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(round_keeping_update("another", exact, BF16), first)
