# SQL that is graded by running it on each row's own SQLite database. It needs bubblewrap. From the project's folder:
#   mcts-dpo run examples/sql/recipe.yaml --out runs/sql
model: HuggingFaceTB/SmolLM2-135M-Instruct
rounds: 2
data: {train: examples/sql/data.jsonl, validation_size: 16, test_size: 24, near_match: 1}  # the questions are all alike
prompt:
  instruction: Write one SQL query.
  response_tokens: 48
  examples:
    - {question: "Table pets(name, kind, age). Which pets are cats?", solution: "SELECT name FROM pets WHERE kind = 'cat';"}
grading: {function: examples/sql/grader.py:same_rows, threshold: 1, seconds: 20}
search: {problems: 32}
