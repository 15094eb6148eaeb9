"""Text as SQLite's full-text search should see it."""

import re
import unicodedata

TOKENIZER = "porter unicode61 remove_diacritics 2 categories 'L* N* Co M*'"
MAX_QUERY_TERMS = 200
# Thai, Japanese, Chinese and Korean words are not set apart by spaces, so they are matched by pairs of characters.
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+")
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about an and any are as at be been but by can could did do does for from had has have how i if in into
        is it its me my of on or our please s should so t tell than that the their them then there these they this
        those to us was we were what when where which who whom why will with would you your""",
    )
)


def indexed(text: str) -> str:
    if text.isascii():
        return text
    return _UNSPACED.sub(lambda run: f" {' '.join(run[0])} ", unicodedata.normalize("NFKC", text).replace("\xad", ""))


def match_expression(query: str) -> str:
    """Any of the query's words, each in quotes so that none is read as an operator."""
    query = unicodedata.normalize("NFKC", query)
    spaced = "".join(each if unicodedata.category(each)[0] in "LNM" else " " for each in _UNSPACED.sub(" ", query))
    words = spaced.split()
    pairs = [" ".join(run[at : at + 2]) for run in _UNSPACED.findall(query) for at in range(max(len(run) - 1, 1))]
    telling = [word for word in words if word.lower() not in _STOP_WORDS or (word.isupper() and len(word) > 1)]
    terms = list(dict.fromkeys(term.lower() for term in (telling + pairs or words)))
    if len(terms) > MAX_QUERY_TERMS:  # A long prompt has its question at one end or the other.
        terms = terms[: MAX_QUERY_TERMS // 2] + terms[-MAX_QUERY_TERMS // 2 :]
    return " OR ".join(f'"{term}"' for term in terms)
