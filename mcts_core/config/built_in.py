"""Our own plug-ins: each name that a setting takes, and the address that it stands for."""

STRATEGIES = {
    "repair": "mcts_core.search.strategies.repair:repair",
    "sample": "mcts_core.search.strategies.sample:sample",
    "puct": "mcts_core.search.strategies.puct:puct",
}
JUDGES = {
    "outcome": "mcts_core.search.judges.outcome:outcome",
    "rollout": "mcts_core.search.judges.rollout:rollout",
    "self": "mcts_core.search.judges.own_verdict:own_verdict",
    "graded": "mcts_core.search.judges.graded:graded",
    "reward_model": "mcts_core.search.judges.reward_model:reward_model",
}
PAIR_RULES = {"ranked": "mcts_core.learning.pairs:ranked"}
OBJECTIVES = {
    "tree": "mcts_core.learning.objectives.tree:tree",
    "sft": "mcts_core.learning.objectives.sft:sft",
    "rwr": "mcts_core.learning.objectives.rwr:rwr",
    "grpo": "mcts_core.learning.objectives.grpo:grpo",
    "ppo": "mcts_core.learning.objectives.ppo:ppo",
    "distill": "mcts_core.learning.objectives.distill:distill",
    "dpo": "mcts_core.learning.objectives.dpo:dpo",
    "cdpo": "mcts_core.learning.objectives.cdpo:cdpo",
    "ipo": "mcts_core.learning.objectives.ipo:ipo",
    "reward": "mcts_core.learning.objectives.reward:reward",
    "value": "mcts_core.learning.objectives.value:value",
}
