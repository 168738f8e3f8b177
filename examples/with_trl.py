"""Search with our tree, and train with TRL: python examples/with_trl.py runs/first"""

import sys

from datasets import Dataset
from trl import DPOConfig, DPOTrainer

import infra

model = str(infra.open_run(sys.argv[1]).best.model)
with infra.open_searcher(sys.argv[1]) as searcher:
    pairs = searcher.pairs(searcher.search(infra.read_problems("small-sums", count=32)))
settings = DPOConfig("runs/trl", num_train_epochs=1, bf16=False, report_to="none")
print(len(pairs), "pairs:", DPOTrainer(model, args=settings, train_dataset=Dataset.from_list(pairs)).train().metrics)
