# SmolLM2-135M learns to act on a CPU with 16 GB: it must look an amount up, and then pay it between the right accounts.
# The warm start shows only the form of a call, with choices that are made at random.
model: HuggingFaceTB/SmolLM2-135M-Instruct
rounds: 3
data:
  train: {source: "mcts_core.problems.bank:requests", count: 2000}
  validation_size: 64
  test_size: 200
environment: {factory: "mcts_core.problems.bank:Bank", max_turns: 3}
grading: {threshold: 1}
prompt: {response_tokens: 96, stop: []}
warm_start: {problems: 48, epochs: 1, batch_size: 4, learning_rate: 2.0e-4}
search: {problems: 400, tokens: 4000}
train: {updates: 8, epochs: 2, movement: 0.02}
eval: {every: 2, test: always}
engine: {cache_mb: 1024}
flow: {keep_models: 1}
