"""Small copies of real models, built from their configurations. Nothing is downloaded."""

import struct

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from benchmarks import models
from polysched.interop.pytorch import backend
from polysched.jitted.function import Jitted

OURS = {"backend": "polysched"}


def left():
    return [one for graph in backend.graphs for one in graph.left]


@pytest.fixture
def programs(monkeypatch):
    """Grows by one with each program that `jit` builds."""
    built, build = [], Jitted._build
    monkeypatch.setattr(Jitted, "_build", lambda *arguments: built.append(None) or build(*arguments))
    return built


def outcome(model, x):
    if x.ndim == 2:
        is_token = torch.arange(x.shape[1]) < torch.tensor([[7], [4]])
        result = model(x, attention_mask=is_token.long(), labels=x.where(is_token, -100))
    else:
        result = model(x, labels=torch.tensor([4, 1]))
    return result.logits, result.loss, torch.autograd.grad(result.loss, list(model.parameters()))


@pytest.mark.parametrize("name", models.MODELS)
def test_a_model_is_taken_whole_and_has_eagers_gradients(name):
    model = models.build(name, small=True)
    x = models.example(model, 2, 18 if name == "resnet" else 7)
    assert_close(outcome(models.compiled(model, OURS), x), outcome(model, x))
    assert {graph.kind for graph in backend.graphs} == {"forward", "backward"} and not left()


def test_weights_that_are_mapped_from_a_file_need_no_other_programs(tmp_path, programs):
    model, path = models.build("gpt2", small=True), tmp_path / "model.safetensors"
    x = models.example(model, 1, 5)
    expected = models.inference(model, x)
    assert_close(models.inference(models.compiled(model, OURS), x), expected)
    count = len(programs)

    # Today's writers pad the header, which those of many checkpoints did not.
    save_file({name: weight.clone() for name, weight in model.state_dict().items()}, path)
    saved = path.read_bytes()
    (length,) = struct.unpack_from("<Q", saved)
    path.write_bytes(struct.pack("<Q", length + 1) + saved[8 : 8 + length] + b" " + saved[8 + length :])
    model.load_state_dict(load_file(path), assign=True)
    assert all(weight.data_ptr() % 4 == 1 for weight in model.parameters())
    assert_close(models.inference(models.compiled(model, OURS), x), expected)
    assert not left() and len(programs) == count


def test_generate_compiles_for_no_new_length(programs):
    model = models.build("llama", small=True)
    twin, counts = models.compiled(model, OURS), []
    for length, tokens in (3, 4), (6, 4), (16, 18), (9, 5):
        x = models.example(model, 2, length)
        assert_close(models.generate(twin, x, tokens), models.generate(model, x, tokens))
        counts.append((len(backend.graphs), len(programs)))
    assert counts[1] == counts[-1] and not left()


def test_the_benchmark_times_only_what_is_right(monkeypatch):
    def doubling(module, examples):
        return lambda *arguments: [2 * result for result in module(*arguments)]

    monkeypatch.setattr(models, "COMPILERS", {"eager": None, "doubling": {"backend": doubling}})
    model = models.build("resnet", small=True)
    times = models.race(models.inference, model, models.example(model, 1, 8))
    assert times["eager"] and times["doubling"] is None
