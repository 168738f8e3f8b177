# The best tree search of docs/results.md, to set against `recommended` on your own problems.
base: recommended
search:
  step: chunk
  step_tokens: 256
  min_step_share: 1
  root_breadth: 4
  breadth: 3
  depth: 3
  iterations: 2
  stop_when_settled: true
  judge: {kind: rollout, rollouts: 4}
