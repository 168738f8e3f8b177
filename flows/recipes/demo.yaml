# SmolLM2-135M learns two-step word problems on a CPU with 8 GB. The model seldom solves them unaided, so the search
# sets the reference solution's steps against the model's own.
model: HuggingFaceTB/SmolLM2-135M-Instruct
rounds: 2
data:
  train: {source: word-problems, count: 2000}
  validation_size: 64
  test_size: 200
prompt: {max_tokens: 512, response_tokens: 256}
search:
  strategy: puct
  problems: 40
  step: line
  step_tokens: 32
  step_slack: 0
  root_breadth: 2
  breadth: 2
  depth: 3
  iterations: 1
  first_step_factor: 4
  temperature: 0.7
  unit_temperature_share: 0
  inject_reference: true
  judge: {kind: outcome}
  outcome: {novel: 0.5}
  merge: {threshold: null}
pairs: {forks: path, filter: solved}
train:
  objective: dpo
  reference: moving
  beta: 0.2
  length_exponent: 1
  nll_weight: 1
  batch_size: 8
  learning_rate: 3.0e-5
  warmup_updates: 2
  schedule: cosine
  schedule_updates: 40
engine: {cache_mb: 512}
flow: {keep_models: 1}
