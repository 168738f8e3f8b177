"""Checks and times every CUDA path, on a model of Qwen3-0.6B's shape with random weights. It needs no network.

PyTorch and Transformers are enough to run it. A check that needs more is left out where that is missing, and is listed.
With `--device cpu` it runs on a small model.
"""

import argparse
import copy
import importlib.util
import os
import random
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers

from benchmarks.table import publish
from infra.engines.embedded.batcher import Batcher
from infra.engines.embedded.cohorts import Cohorts
from infra.engines.embedded.requests import Request
from infra.engines.embedded.runner import Runner
from mcts_core.engine import BFLOAT16_TOLERANCE, Sampling, Tokens, Usage
from mcts_core.learning import losses
from mcts_core.learning.examples import ExampleGroup, Pair
from mcts_core.modelling.packing import Completion, completions
from mcts_core.modelling.scoring import Scorer

MEGABYTE = 1 << 20
SHAPES = {
    "cuda": {"vocab_size": 151_936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128},
    "cpu": {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
}
# Tokens a step, sequences a batch, and the tokens of one long response.
SIZES = {"cuda": (128, 64, 16_000), "cpu": (24, 6, 2000)}


class CheckFailedError(Exception):
    pass


def expect(holds: object, what: str) -> None:
    if not holds:
        raise CheckFailedError(what)


@dataclass
class Rig:
    device: str
    figures: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.step, self.batch, self.long = SIZES[self.device]
        self.config = transformers.Qwen3Config(tie_word_embeddings=True, **SHAPES[self.device])
        self.rng = random.Random(0)
        torch.manual_seed(0)
        with torch.device(self.device):
            self._model = transformers.AutoModelForCausalLM.from_config(self.config, dtype=torch.bfloat16).eval()

    def model(self) -> Any:
        return copy.deepcopy(self._model)

    def text(self, length: int) -> Tokens:
        return self.rng.choices(range(2, self.config.vocab_size), k=length)

    def tree(self) -> ExampleGroup:
        """Four nested pairs."""
        path = self.text(4 * self.step)
        starts = range(0, len(path), self.step)
        pairs = [Pair(path[:start], path[start : start + self.step], self.text(self.step)) for start in starts]
        return ExampleGroup("", self.text(self.step), pairs)

    def synchronize(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    @contextmanager
    def measuring(self, name: str) -> Iterator[None]:
        """Seconds, and on a GPU the peak memory above what was already held."""
        if self.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        started, held = self.synchronize(), torch.cuda.memory_allocated()
        yield
        self.figures[f"{name}_seconds"] = self.synchronize() - started
        if self.device == "cuda":
            self.figures[f"{name}_peak_mb"] = (torch.cuda.max_memory_allocated() - held) / MEGABYTE

    @torch.no_grad()
    def plain_logprobs(self, model: Any, prefix: Tokens, tokens: Tokens) -> torch.Tensor:
        logits = model(torch.tensor([prefix + tokens[:-1]], device=self.device), logits_to_keep=len(tokens)).logits
        return logits[0].float().log_softmax(-1).cpu()


def pair_loss(scorer: Scorer, tree: ExampleGroup) -> torch.Tensor:
    scores = scorer(completions([tree]))
    chosen, rejected = losses.nll(scores.scores, scores.mask).chunk(2)
    return (losses.dpo(rejected - chosen, 1.0) + chosen).mean()


def packing(rig: Rig) -> None:
    """Packed rows in bfloat16 may be no further from float32 than twice what plain rows are."""
    tree, found = rig.tree(), {}
    for name in ("float32", "plain", "packed"):
        scorer = Scorer(rig.model().float() if name == "float32" else rig.model(), packing=name == "packed").train()
        expect(scorer.packed == (name == "packed"), f"trees are not packed: {scorer.obstacle}")
        pair_loss(scorer, tree).backward()
        scorer.zero_grad()
        with rig.measuring(name):
            (loss := pair_loss(scorer, tree)).backward()
        found[name] = float(loss.detach()), torch.cat([p.grad.flatten().float() for p in scorer.parameters()])
    exact_loss, exact = found.pop("float32")
    errors = {name: float((gradient - exact).norm() / exact.norm()) for name, (_, gradient) in found.items()}
    rig.figures |= {f"{name}_gradient_error": error for name, error in errors.items()}
    rig.figures["packed_loss_error"] = abs(found["packed"][0] - exact_loss)
    expect(rig.figures["packed_loss_error"] < 0.02, "the packed loss differs from the plain one")
    expect(errors["packed"] < 2 * errors["plain"] + 0.01, "the packed gradient differs from the plain one")


def sampling(rig: Rig, fast: bool) -> None:
    """Greedy decoding. Random weights give near ties, so a token counts as right if it is as good as the likeliest."""
    name, plain, trunk = "fast_engine" if fast else "slow_engine", rig.model(), rig.text(rig.step)
    prompts = [trunk + rig.text(1 + n % 16) for n in range(rig.batch)]
    limits: Any = SimpleNamespace(cache_mb=1024, batch_mb=8192, batch_tokens=4096, max_requests=rig.batch)
    model = Runner(rig.model(), limits.batch_mb * MEGABYTE) if fast else rig.model()
    engine = (Batcher if fast else Cohorts)(
        model, limits, Usage(), lambda tokens, draw: "length" if len(tokens) == draw.max_tokens else None
    )
    requests = [Request(prompt, Sampling(n, rig.step, n % 2, alternatives=2)) for n, prompt in enumerate(prompts)]
    engine.waiting.extend(requests)
    with rig.measuring(name):
        while engine.waiting or engine.running:
            engine.step()
    width = max(map(len, prompts))
    padded = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=rig.device)
    with rig.measuring("generate"):
        generated = plain.generate(padded, attention_mask=padded > 0, max_new_tokens=rig.step, do_sample=False)
    rig.figures[f"{name}_speedup"] = rig.figures["generate_seconds"] / rig.figures[f"{name}_seconds"]

    def shortfall(logprobs: torch.Tensor, tokens: Tokens) -> float:
        return float((logprobs.amax(-1) - logprobs[range(len(tokens)), tokens]).mean())

    for request, theirs in list(zip(requests, generated[:, width:].tolist(), strict=True))[:6]:
        expected = rig.plain_logprobs(plain, request.tokens, request.new)
        error = float((expected[range(rig.step), request.new] - torch.tensor(request.logprobs)).abs().mean())
        rig.figures[f"{name}_logprob_error"] = max(error, rig.figures.get(f"{name}_logprob_error", 0))
        expect(error < BFLOAT16_TOLERANCE, "log-probabilities differ from those of a plain forward pass")
        if request.draw and not request.draw.temperature:
            allowed = shortfall(rig.plain_logprobs(plain, request.tokens, theirs), theirs) + 0.02
            expect(shortfall(expected, request.new) <= allowed, "greedy tokens are less likely than `generate`'s")


def long_response(rig: Rig, packed: bool) -> None:
    name = "long_packed" if packed else "long_plain"
    scorer = Scorer(rig.model(), packing=packed).train()
    scorer.model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    tokens = rig.text(rig.long)
    with rig.measuring(name):
        scores = scorer([Completion(tokens, 1)]).scores
        scores.mean().backward()
    last = tokens[-rig.step :]
    expected = rig.plain_logprobs(rig.model(), tokens[: -rig.step], last)[range(rig.step), last]
    expect((scores[0, -rig.step :].cpu() - expected).abs().mean() < BFLOAT16_TOLERANCE, "its last tokens are off")
    whole_logits = 4 * rig.long * rig.config.vocab_size / MEGABYTE
    expect(rig.figures.get(f"{name}_peak_mb", 0) < whole_logits, "it takes more memory than its whole logits would")


def lora(rig: Rig) -> None:
    import peft

    tree, adapter = rig.tree(), peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
    scorer, curve = Scorer(peft.get_peft_model(rig.model(), adapter)).train(), []
    optimizer = torch.optim.AdamW([p for p in scorer.parameters() if p.requires_grad], 2e-3, fused=True)
    with rig.measuring("lora"):
        for _ in range(8):
            optimizer.zero_grad()
            (loss := pair_loss(scorer, tree)).backward()
            optimizer.step()
            curve.append(float(loss.detach()))
    expect(scorer.packed and curve[-1] < curve[0] - 0.1, f"the loss went from {curve[0]:.3f} to {curve[-1]:.3f}")
    with torch.no_grad():
        apart = pair_loss(scorer, tree)
        plain = rig.model()
        plain.load_state_dict(scorer.model.merge_and_unload().state_dict())
        merged = pair_loss(Scorer(plain), tree)
    expect(abs(merged - apart) < (curve[0] - curve[-1]) / 4, "merging loses what the adapter learned")


def served(rig: Rig, zero: int, kind: str) -> None:
    """DeepSpeed trains two rounds in its own processes, and an engine must serve the weights that it hands over."""
    import asyncio
    from contextlib import closing
    from dataclasses import replace

    from infra import models
    from infra.engines import create_engine
    from infra.machine.devices import Machine
    from infra.machine.placement import Placement
    from infra.trainer.job import MODEL, MODEL_FILE, STATE, Job
    from infra.trainer.learner import Learner
    from infra.trainer.memory_file import folder_in_memory
    from mcts_core import records
    from mcts_core.config import Config, TinyModelConfig, TrainConfig, TrainerConfig

    async def serve(start: Path, trained: Path, probe: Any) -> None:
        settings = {"kind": kind, "precision": "bfloat16", "start_seconds": 900}
        config = Config.model_validate({"model": str(start), "engine": settings})
        engine = create_engine(Placement(config, Machine.here(), start))
        try:
            await engine.load_weights(start)
            await engine.release()
            await engine.load_weights(trained, probe)
        finally:
            await engine.close()

    with tempfile.TemporaryDirectory() as scratch:
        work, start = Path(scratch), Path(scratch, "start")
        models.build_tiny_model(start, TinyModelConfig(), 0)  # for its tokenizer
        rig.model().save_pretrained(start)
        records.write_lines(work / "examples.jsonl", [rig.tree(), rig.tree()])
        train = TrainConfig(objective="dpo", epochs=3, learning_rate=1e-4, warmup_updates=0)
        trainer = TrainerConfig.model_validate({"zero": zero, "precision": "bfloat16"})
        first = Job(train, trainer, 0, work, start, work / "examples.jsonl", start, yields_gpus=zero < 3)
        (work / "second").mkdir()
        with closing(Learner()) as learner, folder_in_memory(work / "memory", MODEL_FILE) as memory:
            learner.learn(first)
            result, learner.holds = learner.save(), 1
            second = replace(first, work=work / "second", model=first.output / MODEL, state=first.output / STATE)
            probe = learner.learn(replace(second, handover=memory), follows=1)
            asyncio.run(serve(start, memory, probe))
        rig.figures[f"zero_{zero}_positions_per_second"] = result.positions / result.seconds
        expect(result.packed and result.curve[-1]["loss"] < result.curve[0]["loss"] - 0.01, "the loss did not fall")


WHOLE_PRODUCT = ("deepspeed", "pydantic", "joblib", "psutil")
CHECKS: dict[str, tuple[Callable[[Rig], None], tuple[str, ...]]] = {
    "packed against plain rows": (packing, ()),
    "the fast engine against generate": (partial(sampling, fast=True), ()),
    "the slow engine against generate": (partial(sampling, fast=False), ()),
    "a long response, packed": (partial(long_response, packed=True), ()),
    "a long response, plain": (partial(long_response, packed=False), ()),
    "LoRA": (lora, ("peft",)),
    "ZeRO-1, then the embedded engine": (partial(served, zero=1, kind="embedded"), WHOLE_PRODUCT),
    "ZeRO-3, then the embedded engine": (partial(served, zero=3, kind="embedded"), WHOLE_PRODUCT),
    "ZeRO-2, then SGLang": (partial(served, zero=2, kind="sglang"), (*WHOLE_PRODUCT, "$SGLANG_PYTHON")),
}


def is_present(need: str) -> bool:
    return bool(os.environ.get(need[1:]) if need.startswith("$") else importlib.util.find_spec(need))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SHAPES, default="cuda")
    device = parser.parse_args().device
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU here; `--device cpu` runs the same checks small")
    started, rig, failed, left_out = time.perf_counter(), Rig(device), [], []
    for name, (check, needs) in CHECKS.items():
        if missing := [need for need in needs if not is_present(need)]:
            left_out.append(f"{name} (needs {', '.join(missing)})")
            continue
        print(name, file=sys.stderr)
        try:
            check(rig)
        except Exception:  # a GPU is scarce, so one run should show every failure
            traceback.print_exc()
            failed.append(name)
        torch.cuda.empty_cache()
    where = {"device": torch.cuda.get_device_name() if device == "cuda" else device, "torch": torch.__version__}
    publish(where | rig.figures | {"seconds": time.perf_counter() - started, "left_out": left_out, "failed": failed})
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
