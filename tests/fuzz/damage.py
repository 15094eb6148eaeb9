"""Good input, spoilt at random."""

import json

JUNK = [None, True, 0, -1, 1.5, 2**31, 2**70, 1e308, "", " ", "é\0", "\ud800", "a.*.>", "a~b", "../x", "x" * 600]
JUNK += ["0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", [], [None], [[]], {}, {"": {}}, {"type": []}]
SCRAPS = [*b"{}[]\",:\\'\n\0\xff", b"null", b"NaN", b"1e999", b"9" * 5000, b"\\ud800", b"\xef\xbb\xbf", b"[" * 2000]
SCRAPS = [bytes([each]) if isinstance(each, int) else each for each in SCRAPS]


def _places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def in_shape(random, value):
    """A copy of a JSON value with one or two of its members dropped, or replaced by junk or by another."""
    holder = [_copy(value)]
    for _ in range(random.randint(1, 2)):
        places = list(_places(holder))
        (container, key), (source, other) = random.choice(places), random.choice(places)
        if container is not holder and random.random() < 0.2:
            del container[key]
        else:
            container[key] = _copy(source[other] if random.random() < 0.3 else random.choice(JUNK))
    return holder[0]


def _copy(value):
    if isinstance(value, dict):
        return {key: _copy(each) for key, each in value.items()}
    return [_copy(each) for each in value] if isinstance(value, list) else value


def in_bytes(random, data, scraps=SCRAPS):
    """Bytes with a few stretches cut out, doubled, or replaced by a scrap."""
    for _ in range(random.randint(1, 3)):
        start = random.randint(0, len(data))
        end = start + random.choice([0, 1, 1, 5, 40, len(data)])
        data = data[:start] + random.choice([b"", data[start:end] * 2, random.choice(scraps)]) + data[end:]
    return data


def in_json(random, value):
    """A value as JSON, damaged in the one way or the other."""
    if random.random() < 0.7:
        return json.dumps(in_shape(random, value)).encode()
    return in_bytes(random, json.dumps(value).encode())
