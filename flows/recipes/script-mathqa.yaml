# The research code's `mathqa` script: a binary tree, many iterations, and reference steps.
base: paper-maths
search: {root_breadth: 2, breadth: 2, max_children: 4, depth: 3, iterations: 64, inject_reference: true}
train: {batch_size: 192, warmup_updates: 6, schedule_updates: 192}
