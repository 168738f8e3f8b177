# `testbed-tree` with eight steps a problem.
base: testbed-tree
data:
  train: {source: arithmetic-8, count: 44000}
prompt: {response_tokens: 80}
search: {tokens: 40000}
train: {tokens: 40000}
