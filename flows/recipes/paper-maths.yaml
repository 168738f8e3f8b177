# The paper's maths run (arXiv 2405.00451) on eight 40 GB GPUs. The paper searches anew after every update of
# 32 problems; here a round holds 32 such updates, so that it is worth starting a trainer for.
model: akjindal53244/Arithmo-Mistral-7B
rounds: 12
data:
  train: paper-maths
  validation_size: 500
  test: [gsm8k, math]
prompt:
  template: "Question: {question}\n\nAnswer:"
  instruction: ""
  max_tokens: 1536
  response_tokens: 512
search:
  strategy: puct
  problems: 1024
  root_breadth: 5
  breadth: 3
  depth: 4
  iterations: 5
  step_tokens: 128
  judge: {kind: self}
pairs: {rejected: worst, forks: path, filter: solved}
train:
  promotion: latest
  objective: cdpo
  beta: 0.1
  batch_size: 96
  learning_rate: 1.0e-6
  warmup_updates: 12
  schedule: cosine
  schedule_updates: 384
engine:
  kind: sglang
  problems_in_flight: 512
trainer: {zero: 3, precision: bfloat16, row_tokens: 4096, gradient_checkpointing: true}
flow: {keep_models: 2, grading_workers: 16}
