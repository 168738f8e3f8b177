# JSON extraction with partial credit. Each row's system message names the fields. From the project's folder:
#   mcts-dpo run examples/extraction/recipe.yaml --out runs/extraction
model: HuggingFaceTB/SmolLM2-135M-Instruct
rounds: 3
data: {train: examples/extraction/data.jsonl, validation_size: 32, test_size: 80}
prompt: {response_tokens: 48}
grading:
  function: [examples/extraction/rewards.py:right_fields, examples/extraction/rewards.py:only_json]
  weights: [0.8, 0.2]
search: {problems: 96}
