# Qwen2.5-0.5B-Instruct learns GSM8K with LoRA on one 24 GB GPU. verl publishes 54.3% for GRPO with LoRA on this model.
# This recipe has not been run, and its sizes are not tuned.
model: Qwen/Qwen2.5-0.5B-Instruct
rounds: 14
data: {train: gsm8k, validation_size: 500, test: gsm8k}
prompt: {max_tokens: 1536, response_tokens: 1024}
search: {problems: 1024}
train:
  updates: 8
  lora: {rank: 32}
eval: {every: 2}
flow: {keep_models: 2}
