# The command that began tests/data/third-release was `mcts-dpo run third-release.yaml`, in this folder.
model: tiny
tiny: {layers: 1, heads: 1, head_width: 4}
rounds: 1
data: {train: {source: small-sums, count: 20}, validation_size: 4, test_size: 2}
prompt: {response_tokens: 100}
grading: {function: third/reward.py:grade}
search: {strategy: sample, problems: 3, leaves: 6}
tracking: {enabled: false}
