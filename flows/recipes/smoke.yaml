# Every stage in about half a minute, with no download: a tiny model learns small sums.
model: tiny
rounds: 2
data:
  train: {source: small-sums, count: 4000}
  validation_size: 64
  test_size: 64
prompt:
  template: "{question}\n"
  instruction: ""
  answer_format: "####{answer}"
  max_tokens: 1024
  response_tokens: 32
warm_start: {problems: 3200, epochs: 3, learning_rate: 5.0e-3, stop_loss: 0.1}
search:
  strategy: puct
  problems: 48
  step: line
  root_breadth: 4
  breadth: 3
  depth: 2
  iterations: 2
  judge: {kind: rollout, rollouts: 2}
  outcome: {novel: 1}
  merge: {threshold: null}
pairs: {forks: all, filter: outcome}
train: {objective: dpo, nll_weight: 1, batch_size: 16, learning_rate: 1.0e-4, warmup_updates: 0, schedule: constant}
engine: {precision: float32}
trainer: {precision: float32}
