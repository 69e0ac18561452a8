"""Words to add to a parser's input in property tests."""

from string import ascii_lowercase

from hypothesis import strategies as st

UNKNOWN_WORDS = st.text(ascii_lowercase, min_size=3, max_size=8).map("zq{}".format)


def insert_word(text, word, index):
    words = text.split()
    words.insert(index % (len(words) + 1), word)
    return " ".join(words)
