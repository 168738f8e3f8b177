# A reasoning-gym task on which SmolLM2-135M starts near 15%.
model: HuggingFaceTB/SmolLM2-135M-Instruct
rounds: 2
data:
  train: {source: "reasoning-gym:number_sequence", count: 4000, options: {max_complexity: 1}}
  validation_size: 300
  test_size: 400
prompt:
  template: "Question: {question}\nAnswer:\n"
  instruction: ""
  response_tokens: 12
  stop: ["\n"]
  examples:
    - {question: "2, 4, 8, 16, 32, 64, ?", solution: The answer is 128.}
    - {question: "-2, 2, -2, 2, -2, 2, ?", solution: The answer is -2.}
search: {problems: 800, tokens: 3000}
flow: {keep_models: 1}
