# Open answers, scored by a model that is served at any OpenAI-compatible endpoint. From the project's folder:
#   mcts-dpo run examples/judged/recipe.yaml --out runs/judged grading.judge.endpoint=URL grading.judge.model=NAME
model: HuggingFaceTB/SmolLM2-135M-Instruct
rounds: 2
data: {train: {source: examples/judged/data.jsonl, kind: custom}, validation_size: 8, test_size: 8}
prompt: {instruction: Answer in one sentence., response_tokens: 96}
grading:
  function: [judge, examples/judged/brevity.py:too_long]
  weights: [1, -0.3]
  judge:
    endpoint: http://127.0.0.1:30000/v1
    model: default
    rubric: The response gives the same cause as the reference, says nothing false, and is clear to a child of ten.
search: {problems: 24}
