"""Answers questions with a run's own prompt. MLflow stores this file with the model, so it needs only Transformers."""

import json
from pathlib import Path
from typing import Any

OPTIONS = {"max_tokens": 0, "temperature": 0.0, "top_p": 1.0}  # with their defaults; 0 tokens means the run's limit


class Answerer:
    def __init__(self, folder: Path) -> None:
        import torch
        import transformers

        self.settings = settings = json.loads((folder / "settings.json").read_text("utf-8"))
        is_uploaded = (folder / "weights/config.json").exists()
        place = str(folder / "weights") if is_uploaded else _fetched(settings["address"], settings["round"])
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(place, revision=settings["revision"])
        self.model = getattr(transformers, settings["family"]).from_pretrained(place, revision=settings["revision"])
        if settings["adapter"] and not is_uploaded:
            import peft

            self.model = peft.PeftModel.from_pretrained(self.model, _fetched(settings["adapter"], settings["round"]))
        self.model = self.model.cuda() if torch.cuda.is_available() else self.model.float()

    def predict(self, questions: Any, params: dict[str, Any] | None = None) -> list[str] | dict[str, Any]:
        """Responses to a question, a list of them, or a table's `question` column or first column.

        A list may also hold conversations. `{"messages": [...]}` is answered as by a chat endpoint. `max_tokens`,
        `temperature` and `top_p` may stand beside the messages or in `params`; by default the answer is greedy.
        """
        asked_for = dict(params or {})
        if isinstance(questions, dict) and "messages" in questions:
            asked_for |= {name: value for name, value in questions.items() if name not in ("messages", "model")}
            reply = {"role": "assistant", "content": self._answer(self._prompt(questions), **_honoured(asked_for))}
            return {"choices": [{"index": 0, "message": reply}]}
        if hasattr(questions, "keys"):
            questions = questions["question" if "question" in questions else next(iter(questions))]
        asked = [questions] if isinstance(questions, str) else list(questions)
        return [self._answer(self._prompt(each), **_honoured(asked_for)) for each in asked]

    def _prompt(self, asked: Any) -> str:
        asked = asked.get("messages", asked.get("question")) if isinstance(asked, dict) else asked
        if isinstance(asked, str) or not hasattr(asked, "__len__"):
            return str(asked).join(self.settings["frame"])
        frame = self.settings["chats"].get(" ".join(str(message["role"]) for message in asked), ())
        if len(frame) != len(asked) + 1:
            raise ValueError("give a system message if the model takes one, up to 16 exchanges, and a user's message")
        return "".join(around + str(turn["content"]) for around, turn in zip(frame, asked, strict=False)) + frame[-1]

    def _answer(self, text: str, max_tokens: int = 0, temperature: float = 0, top_p: float = 1) -> str:
        import torch

        settings = self.settings
        prompt = self.tokenizer.encode(text, add_special_tokens=False)
        prompt = prompt if prompt[:1] == settings["bos"] else settings["bos"] + prompt
        if (room := min(max_tokens or settings["response_tokens"], settings["max_tokens"] - len(prompt))) <= 0:
            raise ValueError(f"the question is longer than the run's limit of {settings['max_tokens']} tokens")
        ids, ends = torch.tensor([prompt], device=self.model.device), settings["end_tokens"]
        limits = {"max_new_tokens": room, "eos_token_id": ends, "pad_token_id": ends[0], "repetition_penalty": 1.0}
        limits |= {"temperature": temperature, "top_p": top_p, "top_k": 0} if temperature else {}
        new = self.model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=bool(temperature), **limits)
        new = new[0, len(prompt) :]
        # Markers of thinking may be special tokens. They stay, or the answer could not be told from the thinking.
        whole = self.tokenizer.decode([token for token in new.tolist() if token not in ends])
        closed = max(
            (whole.rfind(marker) + len(marker) for marker in settings["closings"] if marker in whole), default=0
        )
        thinking, answer = whole[:closed], whole[closed:]
        for stop in settings["stop"]:
            answer = answer.partition(stop)[0]
        return f"{settings['opening']}{thinking}{answer}"


def _fetched(address: str, stored_round: str) -> str:
    """A local folder or a hub name, for an address in a run's store."""
    import mlflow

    place = mlflow.artifacts.download_artifacts(address) if address.startswith("s3://") else address
    if Path(place).is_absolute() and not any(Path(place).glob("*config.json")):
        raise FileNotFoundError(
            f"{address} is not there. If the run has removed it, `mcts-dpo export {stored_round} --model DIR` makes it"
        )
    return str(place)


def _honoured(asked_for: dict[str, Any]) -> dict[str, Any]:
    """A request's options. One that we lack is refused."""
    given = {name.replace("_completion", ""): value for name, value in asked_for.items() if value is not None}
    given = {name: value for name, value in given.items() if (name, value) not in (("n", 1), ("stream", False))}
    if unknown := given.keys() - OPTIONS.keys():
        raise ValueError(f"this model does not take {min(unknown)}; it takes {', '.join(OPTIONS)}")
    return {name: type(OPTIONS[name])(value) for name, value in given.items()}


def _load_pyfunc(path: str) -> Answerer:
    return Answerer(Path(path))
