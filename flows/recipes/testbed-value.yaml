# A value model for a `testbed-tree` run: docs/results.md has the commands.
base: testbed-tree
rounds: 1
warm_start: {problems: 0}
search: {problems: 6000, tokens: 200000}
train: {objective: value, nll_weight: 30, tokens: null, updates: 32, epochs: 3, schedule_updates: 96}
