"""From training examples to losses: packing, scoring, advantages and objectives."""
