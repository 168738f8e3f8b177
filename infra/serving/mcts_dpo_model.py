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
        self.model = getattr(transformers, settings["family"]).from_pretrained(place, revision=settings["revision"])
        self.model = self.model.cuda() if torch.cuda.is_available() else self.model.float()

    def predict(self, questions: Any, params: dict[str, Any] | None = None) -> list[str] | dict[str, Any]:
        """Greedy responses to a question, a list of them, or a table's `question` column or first column.

        A list may also hold conversations. `{"messages": [...]}` is answered as by a chat endpoint.
        """
        if isinstance(questions, dict) and "messages" in questions:
            reply = {"role": "assistant", "content": self._answer(self._prompt(questions))}
            return {"choices": [{"index": 0, "message": reply}]}
        if hasattr(questions, "keys"):
            questions = questions["question" if "question" in questions else next(iter(questions))]
        asked = [questions] if isinstance(questions, str) else list(questions)
        return [self._answer(self._prompt(each)) for each in asked]

    def _prompt(self, asked: Any) -> str:
        asked = asked.get("messages", asked.get("question")) if isinstance(asked, dict) else asked
        if isinstance(asked, str) or not hasattr(asked, "__len__"):
            return str(asked).join(self.settings["frame"])
        frame = self.settings["chats"].get(" ".join(str(message["role"]) for message in asked), ())
        if len(frame) != len(asked) + 1:
            raise ValueError("give a system message if the model takes one, up to 16 exchanges, and a user's message")
        return "".join(around + str(turn["content"]) for around, turn in zip(frame, asked, strict=False)) + frame[-1]

    def _answer(self, text: str) -> str:
        import torch

        settings = self.settings
        prompt = self.tokenizer.encode(text, add_special_tokens=False)
        prompt = prompt if prompt[:1] == settings["bos"] else settings["bos"] + prompt
        if (room := min(settings["response_tokens"], settings["max_tokens"] - len(prompt))) <= 0:
            raise ValueError(f"the question is longer than the run's limit of {settings['max_tokens']} tokens")
        ids, ends = torch.tensor([prompt], device=self.model.device), settings["end_tokens"]
        limits = {"max_new_tokens": room, "eos_token_id": ends, "pad_token_id": ends[0], "repetition_penalty": 1.0}
        new = self.model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)[0, len(prompt) :]
        # Markers of thinking may be special tokens. They stay, or the answer could not be told from the thinking.
        whole = self.tokenizer.decode([token for token in new.tolist() if token not in ends])
        closed = max(
            (whole.rfind(marker) + len(marker) for marker in settings["closings"] if marker in whole), default=0
        )
        thinking, answer = whole[:closed], whole[closed:]
        for stop in settings["stop"]:
            answer = answer.partition(stop)[0]
        return f"{settings['opening']}{thinking}{answer}"


def _load_pyfunc(path: str) -> Answerer:
    return Answerer(Path(path))
