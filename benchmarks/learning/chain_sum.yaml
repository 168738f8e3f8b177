# A reasoning-gym task on which SmolLM2-135M starts near 15%.
model: HuggingFaceTB/SmolLM2-135M-Instruct
rounds: 2
data:
  train: {source: "reasoning-gym:chain_sum", count: 4000, options: {max_terms: 3, max_digits: 1}}
  validation_size: 300
  test_size: 400
prompt:
  template: "Question: {question}\nAnswer:\n"
  instruction: ""
  response_tokens: 12
  stop: ["\n"]
  examples:
    - {question: "State the final answer to the following arithmetic problem: 2 + 0 - 2 =", solution: The answer is 0.}
    - {question: "State the final answer to the following arithmetic problem: 62 - 59 =", solution: The answer is 3.}
search: {problems: 800, tokens: 3000}
flow: {keep_models: 1}
