"""Our own plug-ins: each name that a setting takes, and the address that it stands for."""

STRATEGIES = {
    "puct": "mcts_core.search.puct:puct",
    "repair": "mcts_core.search.repair:repair",
    "sample": "mcts_core.search.sample:sample",
}
JUDGES = {
    "self": "mcts_core.search.judges:own_verdict",
    "graded": "mcts_core.search.judges:own_verdict",
    "reward_model": "mcts_core.search.judges:reward_model",
    "rollout": "mcts_core.search.judges:rollout",
    "outcome": "mcts_core.search.judges:outcome",
}
PAIR_RULES = {"ranked": "mcts_core.pairs:ranked"}
OBJECTIVES = {
    "dpo": "mcts_core.learning.objectives.preference:dpo",
    "cdpo": "mcts_core.learning.objectives.preference:cdpo",
    "ipo": "mcts_core.learning.objectives.preference:ipo",
    "sft": "mcts_core.learning.objectives.imitation:sft",
    "rwr": "mcts_core.learning.objectives.imitation:rwr",
    "tree": "mcts_core.learning.objectives.imitation:tree",
    "grpo": "mcts_core.learning.objectives.policy_gradient:grpo",
    "ppo": "mcts_core.learning.objectives.policy_gradient:ppo",
    "reward": "mcts_core.learning.objectives.judging:reward",
    "value": "mcts_core.learning.objectives.judging:value",
}
