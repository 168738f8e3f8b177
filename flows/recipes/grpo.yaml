# Plain GRPO, with no tree: eight answers a problem, no KL term, the mean over all tokens, and a higher upper clip.
# It is sized for one 80 GB GPU, and the model and the data are stand-ins for yours.
# train.group.deviation=mean gives MaxRL.
model: HuggingFaceTB/SmolLM2-360M-Instruct
rounds: 12
data: {train: gsm8k, test: gsm8k}
search: {strategy: sample, leaves: 8, problems: 128}
train: {objective: grpo, updates: 4}
