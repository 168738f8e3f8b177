"""Answers questions with a run's own prompt. MLflow stores this file with the model, so it needs only Transformers."""

import json
from pathlib import Path
from typing import Any


class Answerer:
    def __init__(self, folder: Path) -> None:
        import mlflow
        import torch
        import transformers

        self.settings = settings = json.loads((folder / "settings.json").read_text("utf-8"))
        place = str(folder / "weights") if (folder / "weights/config.json").exists() else settings["address"]
        place = mlflow.artifacts.download_artifacts(place) if place.startswith("s3://") else place
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(place, revision=settings["revision"])
        self.model = transformers.AutoModelForCausalLM.from_pretrained(place, revision=settings["revision"])
        self.model = self.model.cuda() if torch.cuda.is_available() else self.model.float()

    def predict(self, questions: Any, params: dict[str, Any] | None = None) -> list[str]:
        """Greedy responses to a question, a list of them, or a table's `question` column or first column."""
        if hasattr(questions, "keys"):
            questions = questions["question" if "question" in questions else next(iter(questions))]
        asked = [questions] if isinstance(questions, str) else list(questions)
        return [self._answer(str(each["question"] if isinstance(each, dict) else each)) for each in asked]

    def _answer(self, question: str) -> str:
        import torch

        settings, text = self.settings, question.join(self.settings["frame"])
        prompt = self.tokenizer.encode(text, add_special_tokens=False)
        prompt = prompt if prompt[:1] == settings["bos"] else settings["bos"] + prompt
        if (room := min(settings["response_tokens"], settings["max_tokens"] - len(prompt))) <= 0:
            raise ValueError(f"the question is longer than the run's limit of {settings['max_tokens']} tokens")
        ids, ends = torch.tensor([prompt], device=self.model.device), settings["end_tokens"]
        limits = {"max_new_tokens": room, "eos_token_id": ends, "pad_token_id": ends[0], "repetition_penalty": 1.0}
        new = self.model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)[0, len(prompt) :]
        thinking, closing, answer = self.tokenizer.decode(new, skip_special_tokens=True).rpartition("</think>")
        for stop in settings["stop"]:
            answer = answer.partition(stop)[0]
        return f"{settings['opening']}{thinking}{closing}{answer}"


def _load_pyfunc(path: str) -> Answerer:
    return Answerer(Path(path))
