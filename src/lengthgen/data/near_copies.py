"""Finds the documents of a corpus that are near-copies of one another, by one-permutation MinHash.

Every passage of 16 tokens is hashed into one of 32 bins, and a document's sketch is its least hash in each bin. Two
sketches agree in about the share of their bins that the two documents have of their passages in common.
"""

import numpy as np
import scipy  # which loads each of its slow parts on first use

_PASSAGE_TOKENS = 16
_BINS = 32
_BLOCK_TOKENS = 1 << 15
_EMPTY = np.iinfo(np.uint64).max
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def group_near_copies(tokens: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """Number the documents, so that two which share half of their passages have the same number.

    Each row of `documents` begins with a start and a size in `tokens`. The longest documents come first.
    """
    count = len(documents)
    sketches = _sketches(tokens, documents)
    # To compare all pairs would take quadratic time. Near-copies have nearly one size, so in each bin a document is
    # compared only with the last one before it that has the same hash.
    links = []
    for hashes in sketches.T:
        order = hashes.argsort(kind="stable")
        earlier = order[:-1]
        later = order[1:]
        agree = (hashes[earlier] == hashes[later]) & (hashes[later] != _EMPTY)
        links.append(np.stack([earlier[agree], later[agree]], 1))
    earlier, later = np.unique(np.concatenate(links), axis=0).T

    shared = np.zeros(len(later), int)
    filled = np.zeros(len(later), int)
    for hashes in sketches.T:
        is_filled = np.minimum(hashes[earlier], hashes[later]) != _EMPTY
        filled += is_filled
        shared += is_filled & (hashes[earlier] == hashes[later])
    alike = 2 * shared >= filled
    if not alike.any():
        return np.arange(count)
    graph = scipy.sparse.coo_array((alike[alike], (earlier[alike], later[alike])), shape=(count, count))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def _sketches(tokens: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """Each document's least hash in each bin, as (documents, bins). The tokens are read a block at a time."""
    in_file = documents[:, 0].argsort()
    ends = documents[in_file, 0] + documents[in_file, 1]
    sketches = np.full(len(documents) * _BINS, _EMPTY, np.uint64)
    for start in range(0, len(tokens) - _PASSAGE_TOKENS + 1, _BLOCK_TOKENS):
        hashes = _hash_passages(tokens[start : start + _BLOCK_TOKENS + _PASSAGE_TOKENS - 1])
        places = np.arange(start, start + len(hashes))
        owners = ends.searchsorted(places, "right")
        hashes[places + _PASSAGE_TOKENS > ends[owners]] = _EMPTY  # these run on into the next document
        bins = hashes.view(np.int64) & (_BINS - 1)
        np.minimum.at(sketches, in_file[owners] * _BINS + bins, hashes)
    return sketches.reshape(-1, _BINS)


def _hash_passages(tokens: np.ndarray) -> np.ndarray:
    """Hash the passage that starts at each token. Each round joins two hashes, and so doubles the tokens covered."""
    hashes = np.asarray(tokens, np.uint64) + np.uint64(1)
    covered = 1
    while covered < _PASSAGE_TOKENS:
        hashes = (hashes[:-covered] * _MULTIPLIER + hashes[covered:]) * _MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
        covered *= 2
    return hashes
