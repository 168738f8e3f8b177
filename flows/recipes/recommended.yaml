# A starting point for a current open model on one 80 GB GPU, with the default method: repair the greedy answer, train
# on the right ones, and steer the rate. The sizes are not tuned on this model.
model: Qwen/Qwen3-4B-Instruct-2507
rounds: 6
data:
  train: math
  validation_size: 500
  test: [math500, gsm8k]
prompt: {max_tokens: 4096, response_tokens: 3072}
search: {problems: 1024, revisit_share: 0.25}
train:
  updates: 8
  epochs: 3
  lora: {rank: 32}
engine: {kind: sglang}
trainer: {precision: bfloat16}
flow: {keep_models: 2, patience: 3, grading_workers: 16}
