# SmolLM2-135M learns from SmolLM2-360M, which scores every token of its answers, on a CPU with 16 GB. No label is
# trained on: for prompts that have no answers, write data.train={source: FILE, kind: open}.
model: HuggingFaceTB/SmolLM2-135M-Instruct
rounds: 4
prompt: {response_tokens: 64}
search: {strategy: sample, leaves: 1, problems: 128}
train: {objective: distill, teacher: HuggingFaceTB/SmolLM2-360M-Instruct, batch_size: 8, movement: 0.05}
flow: {keep_models: 1}
