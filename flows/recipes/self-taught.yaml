# SmolLM2-135M teaches itself two-step word problems on a CPU with 8 GB. It sees two worked examples in its prompt;
# of the problems, only the final answers are used, and only to tell which of its own answers are right.
model: HuggingFaceTB/SmolLM2-135M-Instruct
rounds: 3
data:
  train: {source: word-problems, count: 2000}
  validation_size: 48
  test_size: 200
prompt:
  template: "Question: {question}\nAnswer:\n"
  instruction: ""
  response_tokens: 64
  stop: ["\n\n", "\nQuestion:"]
  examples:
    - question: Sam has 14 cups. Sam buys 6 more. Then Sam loses 3. How many cups does Sam have now?
      solution: "Sam now has 14 + 6 = 20 cups.\nSam now has 20 - 3 = 17 cups.\nThe answer is 17."
    - question: Tess has 8 keys. Tess gives away 2. Then Tess ends up with 3 times as many. How many keys does Tess have now?
      solution: "Tess now has 8 - 2 = 6 keys.\nTess now has 6 * 3 = 18 keys.\nThe answer is 18."
search:
  strategy: repair
  problems: 400
  tokens: 6000
  leaves: 4
  judge: {kind: outcome}
  merge: {threshold: null}
train:
  objective: tree
  updates: 6
  epochs: 2
  learning_rate: 7.0e-6
  warmup_updates: 2
  schedule: constant
engine: {cache_mb: 512}
flow: {keep_models: 1}
