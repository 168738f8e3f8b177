"""Judges tend to favour long answers, so this is set against the judge's score."""


def too_long(response, problem, *, words: int = 25):
    """From 0 at `words` words to 1 at twice as many."""
    return min(1.0, max(0.0, len(response.split()) / words - 1))
