"""A GPT-2, a BERT, a Llama and a ResNet under `torch.compile`: polysched, eager PyTorch and Inductor on the host.

python -m benchmarks.models [gpt2 bert llama resnet] [--checkpoints] [--tokens 128] [--batch 1] [--step generate]

It needs the extra `models`. The weights are random unless `--checkpoints` downloads them. `make gpu-report` has the
same models on a GPU, as its rows model.gpt2 and so on.
"""

import argparse
import copy
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from benchmarks import peers
from benchmarks.contest import OURS, Contender, Contest, WrongResult
from benchmarks.gpu import Gpu, machine
from benchmarks.reporting import cell

# The options of `torch.compile` for each contender. Eager PyTorch has none.
COMPILERS: dict[str, dict[str, Any] | None] = {OURS: {"backend": "polysched"}, "torch": None, "torch.compile": {}}
# The largest error allowed, as a part of the largest value of eager's result.
TOLERANCES = {"torch.float32": 1e-4, "torch.bfloat16": 5e-2}
NEW_TOKENS, ROUNDS, CALLS = 32, 5, 3
GPU_BATCH, GPU_TOKENS = 8, 512


@dataclass(frozen=True)
class Model:
    """A class of `transformers`. With the fields `real` its configuration is the checkpoint's; `small` is for tests."""

    kind: str
    checkpoint: str
    real: Mapping[str, Any]
    small: Mapping[str, Any]


_SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "gpt2": Model(
        "GPT2LMHeadModel", "distilbert/distilgpt2", {"n_layer": 6}, _SMALL | {"bos_token_id": 0, "eos_token_id": 0}
    ),
    "bert": Model("BertForMaskedLM", "google-bert/bert-base-uncased", {}, _SMALL | {"intermediate_size": 24}),
    "llama": Model(
        "LlamaForCausalLM",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
        | {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True},
        _SMALL | {"intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2},
    ),
    "resnet": Model(
        "ResNetForImageClassification",
        "microsoft/resnet-50",
        {"num_labels": 1000},
        {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "downsample_in_first_stage": True, "num_labels": 5},
    ),
}


def build(name: str, small: bool = False, checkpoint: bool = False) -> Any:
    """In float32 on the host, without dropout."""
    torch, model = import_module("torch"), MODELS[name]
    kind = getattr(import_module("transformers"), model.kind)
    if checkpoint:
        return kind.from_pretrained(model.checkpoint, dtype=torch.float32).eval()
    torch.manual_seed(0)
    return kind(kind.config_class(**(model.small if small else model.real))).eval()


def example(model: Any, batch: int, length: int) -> Any:
    """So many sequences of `length` tokens, or images of that height and width."""
    torch = import_module("torch")
    torch.manual_seed(1)
    if model.main_input_name == "pixel_values":
        return torch.randn(batch, 3, length, length).to(model.device, model.dtype)
    return torch.randint(3, model.config.vocab_size, (batch, length)).to(model.device)


def compiled(model: Any, options: Mapping[str, Any] | None) -> Any:
    """A twin with the same weights. It is `forward` that is compiled, since `generate` calls that."""
    twin = copy.copy(model)
    if options is not None:
        twin.forward = import_module("torch").compile(twin.forward, **options)
    return twin


def inference(model: Any, x: Any) -> Any:
    with import_module("torch").no_grad():
        return model(x).logits


def training(model: Any, x: Any) -> Any:
    """The gradients of a cross entropy. That of the first parameter, which has come the longest way, is returned."""
    labels = x if x.ndim == 2 else x.new_zeros(len(x)).long()
    return import_module("torch").autograd.grad(model(x, labels=labels).loss, list(model.parameters()))[0]


def generate(model: Any, x: Any, tokens: int = NEW_TOKENS) -> Any:
    """The logits of each new token."""
    torch, options = import_module("torch"), {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    made = model.generate(x, attention_mask=torch.ones_like(x), do_sample=False, **lengths, **options)
    return torch.stack(made.logits)


STEPS: dict[str, Callable[[Any, Any], Any]] = {step.__name__: step for step in (inference, training, generate)}


def agrees(found: Any, expected: Any) -> bool:
    return bool((found - expected).abs().max() <= TOLERANCES[str(expected.dtype)] * expected.abs().max())


def contest(name: str, gpu: Gpu, small: bool) -> Contest:
    """Inference in bfloat16, for the report."""

    @cache
    def problem() -> Any:
        model = build(name, small).to("cuda", peers.torch_on_gpu().bfloat16)
        x = example(model, 2, 16) if small else example(model, GPU_BATCH, 224 if name == "resnet" else GPU_TOKENS)
        return model, x

    def enter(who: str) -> Contender | None:
        if not peers.torch_on_gpu() or not find_spec("transformers"):
            return None
        model, x = problem()
        peers.torch_on_gpu().compiler.reset()
        options = {"mode": "max-autotune-no-cudagraphs"} if who == "torch.compile" else COMPILERS[who]
        if who == OURS:  # The report may run from a checkout, which registers no name.
            options = {"backend": import_module("polysched.interop.pytorch").backend}
        call = partial(inference, compiled(model, options), x)
        return Contender(call, lambda logits: logits, takes_own_turns=options is not None)

    def check(who: str, logits: Any) -> None:
        if not agrees(logits, inference(*problem())):
            raise WrongResult(who, name)

    return Contest(None, check, {who: partial(enter, who) for who in COMPILERS})


def race(step: Callable[[Any, Any], Any], model: Any, x: Any) -> dict[str, tuple[float, float] | None]:
    """The seconds of each contender's first call, and of its best later one. None if its result is not eager's.

    They take turns, so that a slow spell of the machine falls on all alike.
    """
    expected, calls, first = step(model, x), {}, {}
    for who, options in COMPILERS.items():
        call, start = partial(step, compiled(model, options), x), time.perf_counter()
        if agrees(call(), expected):
            calls[who], first[who] = call, time.perf_counter() - start
    rounds = [{who: min(_seconds(call)) for who, call in calls.items()} for _ in range(ROUNDS)]
    return {who: (first[who], min(one[who] for one in rounds)) if who in calls else None for who in COMPILERS}


def _seconds(call: Callable[[], Any]) -> Iterator[float]:
    for _ in range(CALLS):
        start = time.perf_counter()
        call()
        yield time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--checkpoints", action="store_true", help="load the real weights by name")
    parser.add_argument("--step", choices=STEPS, default="inference")
    parser.add_argument("--tokens", type=int, default=128, help="of each sequence; an image has 224 by 224 pixels")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--no-inductor", action="store_true", help="its first call takes minutes")
    given = parser.parse_args()
    for name in set(given.models) - MODELS.keys():
        parser.error(f"there is no model {name}")
    if given.no_inductor:
        del COMPILERS["torch.compile"]
    torch = import_module("torch")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    torch._dynamo.config.recompile_limit = 64  # The contenders share each model's code.

    print(f"{machine()}, PyTorch {torch.__version__}; {given.step}, batch {given.batch}, {given.tokens} tokens\n")
    headings = ["Model", *(f"{who}, ms" for who in COMPILERS), "Eager / ours", "Our first call, s"]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for name in given.models or MODELS:
        model = build(name, checkpoint=given.checkpoints)
        if given.step == "generate" and not model.can_generate():
            continue
        torch.compiler.reset()
        times = race(STEPS[given.step], model, example(model, given.batch, 224 if name == "resnet" else given.tokens))
        cells = [1e3 * seconds[1] if seconds else "wrong" for seconds in times.values()]
        ours, eager = times[OURS], times["torch"]
        cells += [eager[1] / ours[1], ours[0]] if ours and eager else ["", ""]
        print(f"| {name} | {' | '.join(map(cell, cells))} |", flush=True)


if __name__ == "__main__":
    main()
