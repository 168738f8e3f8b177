"""A user's agent, and the OpenAI-compatible endpoint through which it talks to a model."""
