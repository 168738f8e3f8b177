"""A made-up task with tools: look an amount up, and then pay it between the right two accounts."""

import random
from collections.abc import Iterator
from typing import Any

from mcts_core.environment import Call
from mcts_core.problems.generators import DEFAULT_COUNT, SourceRequest
from mcts_core.seeds import derive_seed
from mcts_core.text.tools import answering, calling

NAMES = (
    "Ann Bob Carl Dan Eva Fred Grace Henry Ian Jack Kate Leo Mary Nick Oliver Paul Rose Sam Tom Victor Will Alice Ben "
    "Emma Frank George Helen James Lucy Mark Peter Sarah"
)
# In each, A pays B. The amount is all of A's balance, or A's debt.
REQUESTS = {
    "balance": [
        "{A} gives all savings to {B}.",
        "Send {B} everything that {A} has.",
        "{B} inherits the fortune of {A}.",
        "Empty the account of {A} into that of {B}.",
        "{A} leaves every coin to {B}.",
        "{B} wins all the money that {A} holds.",
    ],
    "debt": [
        "{A} repays the loan to {B}.",
        "Send {B} what {A} owes.",
        "{B} collects the bill of {A}.",
        "Settle the arrears of {A} with {B}.",
        "{A} clears the tab with {B}.",
        "{B} gets back what {A} has borrowed.",
    ],
}


class Bank:
    branching = "copy"

    def reset(self, balances: list[int], debts: list[int], names: list[str], due: str, **_: Any) -> None:
        """The first of the two names is to pay the second."""
        self._balances, self._debts = dict(zip(names, balances, strict=True)), dict(zip(names, debts, strict=True))
        amount = (balances if due == "balance" else debts)[0]
        self._goal = {names[0]: balances[0] - amount, names[1]: balances[1] + amount}

    def balance(self, name: str) -> int:
        """What one has.

        Args:
            name: who
        """
        return self._balances[name]

    def debt(self, name: str) -> int:
        """What one owes.

        Args:
            name: who
        """
        return self._debts[name]

    def pay(self, sender: str, receiver: str, amount: int) -> str:
        """Moves money.

        Args:
            sender: from
            receiver: to
            amount: coins
        """
        if not 0 < amount <= self._balances[sender] or receiver not in self._balances:
            raise ValueError("refused")
        self._balances[sender] -= amount
        self._balances[receiver] += amount
        return "ok"

    def get_reward(self) -> float:
        return float(self._balances == self._goal)


def _guess(row: dict[str, Any], rng: random.Random) -> list[dict[str, Any]]:
    """Well-formed calls that take no notice of the request, and so are right one time in four."""
    (sender, receiver), tool, bank = rng.sample(row["names"], 2), rng.choice(sorted(REQUESTS)), Bank()
    bank.reset(**row)
    amount = getattr(bank, tool)(sender)
    look, pay = Call(tool, {"name": sender}, str(amount)), {"sender": sender, "receiver": receiver, "amount": amount}
    paid = Call("pay", pay, bank.pay(**pay))
    return [calling([look]), *answering([look]), calling([paid]), *answering([paid]), calling([], "Done.")]


def requests(request: SourceRequest) -> Iterator[dict[str, Any]]:
    """No two ask the same. Each `completion` shows the form of the calls, and nothing else."""
    rng, names = random.Random(derive_seed("bank", request.seed)), NAMES.split()
    every = [(k, text, [a, b]) for k in REQUESTS for text in REQUESTS[k] for a in names for b in names if a != b]
    for due, text, two in rng.sample(every, min(request.count or DEFAULT_COUNT, len(every))):
        amounts = sorted(rng.sample(range(10, 100), 4))
        row = {"names": two, "due": due, "debts": rng.sample(amounts[:2], 2), "balances": rng.sample(amounts[2:], 2)}
        asked = [{"role": "user", "content": text.format(A=two[0], B=two[1])}]
        yield row | {"prompt": asked, "completion": _guess(row, rng)}
