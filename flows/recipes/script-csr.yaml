# The research code's `csr` script, on science multiple choice.
base: paper-science
search: {max_children: 4, depth: 4, iterations: 64}
train: {batch_size: 192, warmup_updates: 26, schedule_updates: 128}
