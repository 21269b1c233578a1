"""A model whose true score is known."""

import numpy as np

from lengthgen.evaluation.predictor import Prediction


class RightOn:
    """Gets each example right with this chance. In any other example, the token before the end token is wrong."""

    def __init__(self, share, seed=0):
        self.share = share
        self.rng = np.random.default_rng(seed)
        self.seen = []

    def predict(self, sequences, rng):
        self.seen.append(sequences)
        guess = sequences.tokens[:, 1:].copy()
        wrong = np.flatnonzero(self.rng.random(len(guess)) >= self.share)
        guess[wrong, sequences.real[wrong].sum(1) - 3] = 0
        return Prediction(np.zeros(guess.shape), guess)
