# One plug-in of each kind. From the project's folder:
#   mcts-dpo run smoke --out runs/first
#   mcts-dpo run examples/everything.yaml --out runs/mine model=runs/first
base: smoke
rounds: 1
warm_start: {problems: 0}
data:
  train: {source: examples/source.py:sums, count: 300, options: {largest: 4}}
grading: {function: examples/grader.py:closeness}
search:
  strategy: examples/strategy.py:retry_from_lines
  options: {tries: 2}
  judge: {kind: examples/judge.py:Brevity}
pairs: {rule: examples/pair_rule.py:whole_answers}
train: {objective: examples/simpo.py:simpo, beta: 2, options: {gamma: 0.5}}
