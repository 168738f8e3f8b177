# SmolLM2-135M learns real word problems on a CPU with 16 GB. Give it data.train, data.validation and data.test, whose
# rows have a `question` and an `answer`. The warm start takes 150 that also have a `solution`; the rounds use only the
# answers.
model: HuggingFaceTB/SmolLM2-135M-Instruct
rounds: 10
prompt: {template: "Question: {question}\nAnswer:\n", instruction: "", response_tokens: 48}
warm_start: {problems: 150, batch_size: 8, learning_rate: 1.0e-4}
search: {problems: 420}
# Both were chosen on validation; see docs/results.md.
train: {epochs: 2, average_rounds: 2}
eval: {every: 10, test: always}
engine: {cache_mb: 1024}
flow: {keep_models: 1}
