# The research code's `mathqa_llama3` script. The model is gated: set HF_TOKEN.
base: script-mathqa
model: meta-llama/Meta-Llama-3-8B-Instruct
prompt: {template: null, instruction: null}
