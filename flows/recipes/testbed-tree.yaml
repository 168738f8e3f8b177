# The contest of docs/results.md. A tiny model is warm-started to 50% on three-step arithmetic, and then learns from
# its own right answers, which a tree finds by repairing the greedy one.
base: testbed
rounds: 4
data:
  train: {source: arithmetic, count: 44000}
  validation_size: 1000
warm_start: {problems: 32000, epochs: 3, stop_loss: null, stop_accuracy: 0.5, check_every: 40, average_updates: 50}
search:
  strategy: repair
  problems: 4000
  tokens: 25000
  leaves: 6
  stop_when_settled: false
  judge: {kind: outcome}
train:
  objective: tree
  nll_weight: 0
  updates: 8
  epochs: 4
  tokens: 25000
  learning_rate: 8.0e-4
  warmup_updates: 10
  schedule_updates: 128
