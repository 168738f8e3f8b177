# One run that learns two tasks, each under its own grader and prompt. From the project's folder:
#   mcts-dpo run examples/two_tasks.yaml --out runs/two-tasks
model: HuggingFaceTB/SmolLM2-135M-Instruct
rounds: 3
data:
  train:
    - source: examples/extraction/data.jsonl
      name: extraction
      grading:
        function: [examples/extraction/rewards.py:right_fields, examples/extraction/rewards.py:only_json]
        weights: [0.8, 0.2]
    - source: word-problems
      count: 400
      prompt:
        template: "Question: {question}\nAnswer:\n"
        instruction: ""
        stop: ["\n\n", "\nQuestion:"]
        examples:
          - question: Sam has 14 cups. Sam buys 6 more. Then Sam loses 3. How many cups does Sam have now?
            solution: "Sam now has 14 + 6 = 20 cups.\nSam now has 20 - 3 = 17 cups.\nThe answer is 17."
          - question: Tess has 8 keys. Tess gives away 2. Then Tess ends up with 3 times as many. How many keys does Tess have now?
            solution: "Tess now has 8 - 2 = 6 keys.\nTess now has 6 * 3 = 18 keys.\nThe answer is 18."
  validation_size: 48
  test_size: 160
prompt: {response_tokens: 48}
search: {problems: 112, leaves: 4}
train: {batch_size: 8}
eval: {every: 3}
