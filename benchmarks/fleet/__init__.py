"""A simulation: the real search and the real client, against servers that batch as SGLang does, in simulated time."""
