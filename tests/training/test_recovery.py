import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from riva_kit.messages import UserError
from riva_kit.training import precision
from riva_kit.training.loop import Schedule, train_network


@pytest.fixture
def train(make_job, monkeypatch):
    """Train a linear regression for ten steps, with the inputs passed through `inject_fault`."""
    monkeypatch.setattr(precision, "has_native_bf16", lambda: False)

    def run_training(inject_fault, *first_layers):
        torch.manual_seed(0)
        network = nn.Sequential(*first_layers, nn.Linear(3, 1))
        groups, job = [{"params": network.parameters(), "lr": 0.1}], make_job(1e9)

        def criterion(x):
            return (network(inject_fault(x)) - x.sum(1, keepdim=True)).square().mean()

        steps = train_network(network, groups, criterion, lambda rng: [rng.random(3, np.float32)], Schedule(7, 10), job)
        assert steps == job.log.history[-1]["step"] == 10
        return network.state_dict()

    return run_training


def create_memory_limit(max_batch_size):
    def check_batch_size(x):
        if len(x) > max_batch_size:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return x

    return check_batch_size


def test_a_batch_that_does_not_fit_is_split_and_gives_the_same_weights(train, capsys):
    torch.testing.assert_close(train(create_memory_limit(2)), train(create_memory_limit(7)))
    assert "each batch of 7 is now split into 4 micro-batches" in capsys.readouterr().err
    with pytest.raises(UserError, match="one sample does not fit"):
        train(create_memory_limit(0))


def test_an_overflow_skips_one_step_and_keeps_batch_norm_finite(train, capsys):
    factors = iter([1, 1, torch.inf])
    state = train(lambda x: x * next(factors, 1), nn.BatchNorm1d(3))
    assert all(tensor.isfinite().all() for tensor in state.values())
    assert capsys.readouterr().err.count("skipping a step") == 1


@pytest.mark.parametrize(("free_bytes", "expected_count"), [(64e6, 0), (300e6, 1), (8e9, 2)])
def test_the_worker_count_is_limited_by_shared_memory(make_job, monkeypatch, capsys, free_bytes, expected_count):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=int(free_bytes)))
    assert replace(make_job(), device=torch.device("cuda"), threads=2).worker_count == expected_count
    assert ("MB free" in capsys.readouterr().err) == (expected_count < 2)
