"""Where problems come from: sources, and a chat endpoint that writes tests."""
