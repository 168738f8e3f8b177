# The command that began tests/data/format-2 was `mcts-dpo run format-2.yaml`. It was killed in the save of round 2.
base: smoke
rounds: 2
tiny: {layers: 1, heads: 1, head_width: 4}
data: {train: {source: small-sums, count: 20}, validation_size: 2, test_size: 0}
warm_start: {problems: 0}
search: {problems: 2, root_breadth: 2, breadth: 2, depth: 1, inject_reference: true, judge: {kind: outcome}}
pairs: {filter: none}
eval: {every: 2}
tracking: {enabled: false}
