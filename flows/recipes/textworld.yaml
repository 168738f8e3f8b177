# SmolLM2-135M learns to play TextWorld's generated games on a CPU with 16 GB. It needs the extra `textworld`.
# The warm start has a few walkthroughs; the rounds know only whether a game was won. Test games are other games.
model: HuggingFaceTB/SmolLM2-135M-Instruct
rounds: 9
data:
  train: {source: "mcts_core.problems.text_games:games", count: 200}
  validation: {source: "mcts_core.problems.text_games:games", split: validation, count: 50}
  test: {source: "mcts_core.problems.text_games:games", count: 100}
  task_columns: [game]
environment: {agent: "mcts_core.problems.text_games:play", episodes: 32}
prompt: {response_tokens: 16, max_tokens: 2048}
warm_start: {problems: 8, epochs: 12, batch_size: 4, learning_rate: 1.0e-4}
search: {problems: 50}
train: {updates: 8, movement: 0.02}
eval: {every: 3, test: always}
engine: {cache_mb: 2048}
flow: {keep_models: 1}
