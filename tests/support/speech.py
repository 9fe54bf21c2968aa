"""Real speech: five sentences of a LibriVox recording, from Debian's pocketsphinx-testdata."""

import re
from pathlib import Path

import pytest

SPEECH = sorted(Path("/usr/share/pocketsphinx/test/data/librivox").glob("*.wav"))
needs_speech = pytest.mark.skipif(not SPEECH, reason="needs pocketsphinx-testdata; see docs/development/testing.md")


def words(text):
    return " ".join(re.findall("[a-z]+", text.lower()))
