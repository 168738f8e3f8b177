# The file that began the run in second-release/, at 6412e4a. It names no method, and so got that release's defaults.
model: tiny
rounds: 1
tiny: {layers: 1, heads: 1, head_width: 4}
data: {train: {source: small-sums, count: 20}, validation_size: 2, test_size: 2}
prompt: {template: "{question}\n", instruction: "", answer_format: "####{answer}", response_tokens: 24}
search: {problems: 2, root_breadth: 2, breadth: 2, depth: 1, iterations: 1, inject_reference: true, merge: {threshold: null}}
pairs: {filter: none}
tracking: {enabled: false}
