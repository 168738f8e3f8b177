# A tiny model is warm-started to partial skill at three-step arithmetic, and then learns from its own samples alone.
model: tiny
tiny: {layers: 3, heads: 4, head_width: 16}
rounds: 6
data:
  train: {source: arithmetic, count: 60000}
  validation_size: 500
  test_size: 1000
prompt:
  template: "{question}\n"
  instruction: ""
  answer_format: "####{answer}"
  stop: []
  response_tokens: 48
warm_start: {problems: 48000, epochs: 2, batch_size: 32, learning_rate: 3.0e-3, stop_loss: 0.105}
search:
  strategy: puct
  problems: 2000
  step: line
  root_breadth: 4
  breadth: 4
  depth: 3
  iterations: 2
  stop_when_settled: true
  judge: {kind: rollout, rollouts: 2}
  outcome: {novel: 1}
  merge: {threshold: null}
pairs: {forks: all, filter: outcome}
train:
  objective: dpo
  reference: moving
  beta: 0.2
  length_exponent: 1
  nll_weight: 1
  batch_size: 16
  learning_rate: 4.0e-4
  warmup_updates: 4
  schedule: linear
  schedule_updates: 340
engine: {precision: float32, problems_in_flight: 512, max_requests: 512, batch_tokens: 4096}
trainer: {precision: float32, row_tokens: 4096, checkpoint_every: null}
