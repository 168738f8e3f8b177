"""Finding and comparing stated answers: maths, choices and words."""
