# `recommended`, with a DPO term at each fork: the repaired branch against the one that it replaced. On the test bed
# of docs/results.md the term cost a point, so set the two against each other on your own problems.
base: recommended
train: {contrast: dpo, reference: moving}
