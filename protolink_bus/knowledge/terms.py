"""Text as SQLite's full-text search should see it."""

import re
import unicodedata

import regex
from anyascii import anyascii

TOKENIZER = "porter unicode61 remove_diacritics 2 categories 'L* N* Co M*'"
MAX_QUERY_TERMS = 200
# Chinese, Japanese, Korean, Thai and its neighbours do not set words apart, so they are matched by pairs of characters.
_UNSPACED = regex.compile(r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Line_Break=Complex_Context}]+")
# Of the invisible characters, these two stand between words. The others stand inside one.
_INVISIBLE = regex.compile(r"(?![\u200b\u200c])\p{Default_Ignorable_Code_Point}")
# No writing needs so many, and normalizing them takes quadratic time.
_EXCESS_MARKS = regex.compile(r"(\p{M}{30})\p{M}+")
_SYMBOL = regex.compile(r"\p{S}")
_NO_WORD = regex.compile(r"[^\p{L}\p{N}\p{M}]+")
# Writers add or omit accents, points and the Arabic stretching stroke. The vowel signs and tones of South and
# Southeast Asia and the voicing marks of kana are always written, and count as letters.
_OPTIONAL_MARK = regex.compile(
    r"[\p{M}&&[\p{InSC=Other}\p{InSC=Nukta}\p{InSC=Cantillation_Mark}]--\p{Block=Hiragana}]|\u0640", regex.V1
)
_OTHER_LATIN = regex.compile(r"[\p{Latin}--\p{ASCII}]", regex.V1)
_BROKEN_WORD = regex.compile(r"(?<![\p{L}\p{M}])([\p{L}\p{M}]++)[-\xad\u2010]\n[ \t]*+(?=([\p{L}\p{M}]+))")
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about an and any are as at be been but by can could did do does for from had has have how i if in into
        is it its me my of on or our please s should so t tell than that the their them then there these they this
        those to us was we were what when where which who whom why will with would you your""",
    )
)


def indexed(text: str) -> str:
    if "\n" in text:  # A hyphen at a line's end may or may not belong to the word, so both forms count.
        text = " ".join([text, *map("".join, _BROKEN_WORD.findall(text))])
    if text.isascii():
        return text
    return _UNSPACED.sub(lambda run: f" {' '.join(run[0])} ", _fold(_words(text)))


def _words(text: str) -> str:
    # Set apart first, since some symbols become letters, as ™ does.
    text = _SYMBOL.sub(r" \g<0> ", _EXCESS_MARKS.sub(r"\1", _INVISIBLE.sub("", text)))
    return _NO_WORD.sub(" ", unicodedata.normalize("NFKC", text))


def _fold(words: str) -> str:
    """Without case and optional marks. Letters such as ł, ø and the dotless i have no mark to take off."""
    bare = _OPTIONAL_MARK.sub("", unicodedata.normalize("NFD", words).casefold())
    return unicodedata.normalize("NFC", _OTHER_LATIN.sub(lambda letter: _as_ascii(letter[0]), bare))


def _as_ascii(letter: str) -> str:
    spelt = anyascii(letter).lower()
    return spelt if spelt.isalpha() else letter


def match_expression(query: str) -> str:
    """Any of the query's words, each in quotes so that none is read as an operator."""
    query = _words(query)
    words, runs = _UNSPACED.sub(" ", query).split(), _UNSPACED.findall(_fold(query))
    pairs = [" ".join(run[at : at + 2]) for run in runs for at in range(max(len(run) - 1, 1))]
    telling = [word for word in words if word.lower() not in _STOP_WORDS or (word.isupper() and len(word) > 1)]
    terms = list(dict.fromkeys(_fold(" ".join(telling if telling or pairs else words)).split() + pairs))
    if len(terms) > MAX_QUERY_TERMS:  # A long prompt has its question at one end or the other.
        terms = terms[: MAX_QUERY_TERMS // 2] + terms[-MAX_QUERY_TERMS // 2 :]
    return " OR ".join(f'"{term}"' for term in terms)
