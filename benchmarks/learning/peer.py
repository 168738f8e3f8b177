"""TRL's GRPOTrainer, from our warm start, with our prompts, our grader and our budget of sampled tokens."""

import tempfile
import time

from benchmarks.learning.entries import GROUP
from benchmarks.learning.runs import Figures, train_and_evaluate
from flows.recipes.configuring import load_config
from infra import models
from infra.machine import allocator, processor
from infra.run import Run

PROBLEMS_AN_UPDATE = 8


def train_with_trl(recipe: str, start: str, overrides: list[str], on: str) -> Figures:
    """Its model is evaluated by the same code as ours, as round 0 of a run of its own. `seconds` leaves that out."""
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    allocator.keep_freed_memory()  # as our side does
    with Run(start, load_config(recipe, overrides)) as run, tempfile.TemporaryDirectory() as work:
        config, prompter, problems = run.config, run.prompter, list(run.record.problems("train"))
        budget, sampled = config.rounds * config.search.tokens, list[int]()

        def reward(completion_ids: list[list[int]], place: list[int], **_: object) -> list[float]:
            sampled.extend(map(len, completion_ids))
            grade = run.bench.grader.grade_now
            return [
                float(grade(problems[number], prompter.text(tokens), not prompter.is_finished(tokens)) == "correct")
                for number, tokens in zip(place, completion_ids, strict=True)
            ]

        class StopAtBudget(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_training_stop = sum(sampled) >= budget

        settings = GRPOConfig(
            work,
            num_generations=GROUP,
            per_device_train_batch_size=2 * GROUP,
            gradient_accumulation_steps=PROBLEMS_AN_UPDATE // 2,
            max_completion_length=config.prompt.response_tokens,
            temperature=0.8,
            epsilon_high=0.28,
            learning_rate=config.train.learning_rate,
            lr_scheduler_type="constant_with_warmup",
            warmup_steps=config.train.warmup_updates,
            max_steps=budget,
            seed=config.seed,
            optim="adamw_torch_fused",
            gradient_checkpointing=False,
            bf16=processor.has_bfloat16() or torch.cuda.is_available(),  # wherever our side has it
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = [{"prompt": prompter.prompt_text(p.without_labels()), "place": n} for n, p in enumerate(problems)]
        began = time.perf_counter()
        trainer = GRPOTrainer(
            models.load_model(run.record.model(0), "float32"),
            reward,
            settings,
            Dataset.from_list(rows),
            processing_class=prompter.tokenizer,
            callbacks=[StopAtBudget()],
        )
        trainer.train()
        trainer.save_model(f"{work}/model")
        seconds = time.perf_counter() - began
        as_round_0 = [f"model={work}/model", f"data.frozen={start}", "warm_start.problems=0", "rounds=0"]
        figures = train_and_evaluate(recipe, f"{work}/run", [*overrides, *as_round_0], on, samples=on == "test")
    spent = {"sampled_tokens": sum(sampled), "tokens": sum(sampled), "updates": trainer.state.global_step}
    return figures | spent | {"seconds": seconds}
