# The best method without a tree in the contest of docs/results.md, at the budget of `testbed-tree`: one greedy answer
# a problem, and training on those that are right.
base: testbed-tree
search: {strategy: sample, leaves: 1, greedy_first: true}
train: {learning_rate: 8.0e-4}
