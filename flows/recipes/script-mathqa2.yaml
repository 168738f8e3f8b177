# The research code's `mathqa2` script: `mathqa` without reference steps.
base: script-mathqa
search: {inject_reference: false}
