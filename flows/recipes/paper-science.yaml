# The paper's science run. The paper also trains on AI2 Science, which has ARC's schema: add its files to data.train.
base: paper-maths
model: upaya07/Arithmo2-Mistral-7B
rounds: 8
data:
  train: paper-science
  test: [arc-challenge, commonsenseqa, sciq]
prompt: {instruction: null, response_tokens: 256}
search:
  root_breadth: 4
  breadth: 2
  depth: 3
  step_tokens: 32
  step_slack: 0
  outcome: {early_scale: [0, 0.5]}
train: {learning_rate: 2.0e-6, warmup_updates: 50, schedule_updates: 256}
