"""A tokenizer whose chat template opens the thinking block, and whose markers are special tokens."""

from infra import models
from mcts_core.config import PromptConfig
from mcts_core.text.prompts import Prompter

TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: <think>{{ '\\n' }}"
    "{% if enable_thinking is false %}</think>{{ '\\n' }}{% endif %}{% endif %}"
)


def thinking_prompter(tiny):
    tokenizer = models.load_tokenizer(tiny)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    return Prompter(tokenizer, PromptConfig(instruction=""))
