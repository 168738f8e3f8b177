"""Which method learns the most? Methods on several beds, at equal budgets, over several seeds.

All methods start from the same warm starts, and get the same sampled tokens. Each one's rate is chosen on the
validation problems of one or two seeds; its last round is then tested on every seed. On the real word problems, TRL's
GRPOTrainer takes part, and the last figure is the share of its time in which the default reaches its accuracy.
The figures and the unfinished runs are kept under --out, so the same command resumes.
"""
