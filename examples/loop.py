"""SmolLM2-135M learns JSON extraction in a plain loop. From the project's folder: python examples/loop.py"""

import infra

REWARDS = ["examples/extraction/rewards.py:right_fields", "examples/extraction/rewards.py:only_json"]
problems = list(infra.read_problems("examples/extraction/data.jsonl", keep_rows=True))

with infra.open_session(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    leaves=4,
    prompt={"response_tokens": 48},
    grading={"function": REWARDS, "weights": [0.8, 0.2]},
    train={"batch_size": 4},
) as session:
    for start in range(0, 128, 32):
        trees = session.search(problems[start : start + 32])
        figures = session.learn(trees)
        print(f"reward {figures['reward']:.2f} on new problems, then {figures['updates']} updates")
    print("Saved", session.save("runs/loop"))
