"""Looks for faults in a corpus that would make its scores say less than they seem to."""

import numpy as np

from lengthgen.tasks import Text

_PASSAGES, _PASSAGE_TOKENS = 16, 256
_SAMPLED_TOKENS = 20_000
_MOSTLY_UNSEEN = 0.4
"""Under a large vocabulary, a fifth of any text is too rare to be in the sample."""
_SEARCHED_BYTES = 1 << 26
"""How much of a corpus is searched for held-out passages."""


def corpus_warnings(task: Text) -> list[str]:
    """Warn of what a report's reader must know."""
    corpus, length, warnings = task.corpus, task.config.train_length, []
    sizes = corpus.train[:, 1]
    if (full := sizes[sizes >= task.span(length)].sum() / sizes.sum()) < 0.5:
        warnings.append(f"most documents are short: only {full:.1%} of training inputs have all {length:,} tokens")
    held = corpus.test[:, 1].sum() / (corpus.test[:, 1].sum() + sizes.sum())
    if held > 2.5 * task.config.held_out:
        warnings.append(
            f"{held:.0%} of the text is held out, since that is done by whole documents, the longest included"
        )
    seen, tested = (_sample(corpus.tokens, parts) for parts in (corpus.train, corpus.test))
    if len(tested) and (unseen := np.isin(tested, seen, invert=True).mean()) > _MOSTLY_UNSEEN:
        warnings.append(f"the held-out text is unlike the training text: {unseen:.0%} of its tokens hardly occur there")
    if repeated := _count_repeated(task):
        warnings.append(
            f"{repeated} of {_PASSAGES} held-out passages also occur in the training text, so a model can score "
            "by memory. Remove files that repeat others"
        )
    if (share := float(np.mean(seen == task.tokenizer.unknown))) > 0.01:
        warnings.append(
            f"the tokenizer does not know {share:.0%} of the tokens. Their text is never predicted, so "
            "perplexity and bits per byte are too low"
        )
    return warnings


def _places(parts: np.ndarray, count: int, span: int = 1) -> np.ndarray:
    """Spread up to `count` places evenly over some parts of a corpus, each with room for `span` tokens."""
    room = np.maximum(parts[:, 1] - span + 1, 0)
    picks = np.linspace(0, room.sum() - 1, min(count, room.sum())).astype(int)
    within = np.searchsorted(room.cumsum(), picks, "right")
    return parts[within, 0] + picks - (room.cumsum() - room)[within]


def _sample(tokens: np.ndarray, parts: np.ndarray) -> np.ndarray:
    return np.asarray(tokens[_places(parts, _SAMPLED_TOKENS)])


def _count_repeated(task: Text) -> int:
    """Count how many of some held-out passages occur, word for word, in a training document too."""
    tokens, places = task.corpus.tokens, _places(task.corpus.test, _PASSAGES, _PASSAGE_TOKENS)
    train = task.corpus.train[task.corpus.train[:, 1] >= _PASSAGE_TOKENS]
    searched, left = [], _SEARCHED_BYTES // tokens.itemsize
    for start, size in train.tolist():
        searched.append(tokens[start : start + min(size, left)].tobytes())
        if (left := left - size) <= 0:
            break
    text = b"".join(searched)
    return sum(tokens[place : place + _PASSAGE_TOKENS].tobytes() in text for place in places)
