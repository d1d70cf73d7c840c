"""The words that processes share."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from mmreplay.kernels.control import add_to_word, replace_word


def test_replacing_a_word_never_undoes_an_addition():
    word = np.zeros(1, np.int64)

    def add():
        for _ in range(100_000):
            add_to_word(word, 1)

    assert not replace_word(word, 1, 5) and replace_word(word, 0, 5) and word[0] == 5
    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(add)
        while not adding.done():
            seen = int(word[0])
            replace_word(word, seen, seen)
    assert word[0] == 100_005
