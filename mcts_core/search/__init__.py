"""Searching for a model's answers: the tree, the strategies that grow it, and the judges that value its steps."""
