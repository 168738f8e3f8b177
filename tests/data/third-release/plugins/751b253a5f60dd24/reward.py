from scale import LONGEST


def grade(response, problem):
    return len(response) / LONGEST
