"""Episodes: what asks the model for its turns. That is a plain question, our own tool loop, or a user's agent."""
