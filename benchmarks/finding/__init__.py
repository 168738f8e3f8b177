"""What a search finds for its tokens, with no training: problems solved against sampled tokens, as a curve.

Every method begins with the greedy answer, and is counted on the problems which that answer missed. All that is sampled
is kept on disk, so another method costs only what it samples anew.
"""
