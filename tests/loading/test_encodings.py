import pytest

from torchstress.loading.encodings import decode_text

TEXTS = [
    "",
    "5 €\n",
    "°C\n",
    "tea\ncafé",
    "a,b\n" + "1,2\n" * 60_000 + "é,3\n",
    "é\x1a\x1a\x01\n",
    'page,label\n<meta charset="windows-1252">é,0\n',
    'page,label\n<meta charset="utf-8">é,0\n',
    "# coding: latin-1\né\n",
    "a+AOk-b,~{x~},\x1b$B\n",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_only_the_bytes_decide_the_encoding(text, encoding):
    assert decode_text(text.encode(encoding)) == text
