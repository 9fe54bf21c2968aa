"""Sound reaches the model as ffmpeg decodes it, in stretches that together are the whole."""

import base64
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import transformers

from shardgen import Generator, Request
from shardgen.errors import BadJobError, InvalidRowError
from shardgen.media import audio
from shardgen.media.modality import Wanted
from shardgen.media.opening import MediaPolicy
from shardgen.media.splitting import Splitter
from shardgen.types.media import MediaRef
from shardgen.types.parts import SplitRequest
from support import tiny
from support.media import clip, encoded, picture, tones, wav
from support.oracle import assert_greedy, chat_inputs
from support.programs import ffmpeg, needs
from support.speech import SPEECH, needs_speech, words

PICTURES = ["-f", "lavfi", "-i", "testsrc2=64x48:10", "-shortest"]
# By a file's name: how ffmpeg makes it.
FORMS = {
    "stereo.wav": ["-af", "pan=stereo|c1=c0", "-ar", 44100],  # the left channel is silent
    "telephone.wav": ["-ar", 8000, "-c:a", "pcm_mulaw"],
    "deep.flac": ["-ar", 96000, "-sample_fmt", "s32"],
    "a.mp3": ["-ar", 44100, "-ac", 2],
    "a.opus": [],
    "a.m4a": ["-ar", 48000],
    "clip.mp4": [*PICTURES, "-ar", 48000, "-ac", 6],
    "clip.webm": PICTURES,
}


def decoded(ref, seconds=200):
    ref = ref if isinstance(ref, MediaRef) else MediaRef("audio", ref)
    return audio.decode(ref, MediaPolicy(None), Wanted(max_seconds=seconds), 0)


def split(data, **changes):
    settings = {"pages": None, "split": None, "min_scene": 2, "max_scene": 60, "sound": False, "heard_seconds": 30}
    return Splitter(**settings | changes)(SplitRequest(0, MediaRef("audio", data)), MediaPolicy(None)).parts


def converted(source, path):
    """Its bytes, and its samples as ffmpeg gives them."""
    ffmpeg("-i", source, *FORMS[path.name], path)
    return path.read_bytes(), np.frombuffer(
        ffmpeg("-i", path, "-ac", 1, "-ar", 16000, "-f", "s16le", "-"), "<i2"
    ) / 2**15


def notes(samples):
    """The pitch, and the level, in the middle of each fifth of a second. A container's clock may shift it a little."""
    middles = samples[: len(samples) // 3200 * 3200].reshape(-1, 3200)[:, 1400:3000]
    return np.c_[abs(np.fft.rfft(middles)).argmax(1), 50 * middles.std(1)]


@needs("ffmpeg")
@pytest.mark.parametrize("name", FORMS)
def test_the_samples_are_ffmpegs_whole_and_in_parts(tmp_path, name):
    (tmp_path / "source.wav").write_bytes(wav(tones(0, 7)))
    data, theirs = converted(tmp_path / "source.wav", tmp_path / name)
    whole, parts = decoded(data), [decoded(ref) for ref in split(data, split=2.5).values()]
    assert abs(len(whole) - len(theirs)) < 400 and len(parts) == 3 and abs(sum(map(len, parts)) - len(whole)) < 20
    for ours in (whole, np.concatenate(parts)):
        assert notes(ours)[:34] == pytest.approx(notes(theirs)[:34], rel=0.02, abs=1)


@pytest.mark.slow
@needs_speech
def test_whisper_transcribes_our_samples_as_it_does_ffmpegs(tmp_path):
    whisper = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    for name in FORMS:
        data, theirs = converted(SPEECH[0], tmp_path / name)
        texts = [words(whisper(one.astype(np.float32))["text"]) for one in (decoded(data), theirs)]
        assert texts[0] == texts[1] and "leisure to consider how much there might be" in texts[0], name


@needs_speech
def test_long_speech_is_cut_between_sentences_and_no_sample_is_lost():
    sentences = [np.pad(decoded(Path(path).read_bytes()), (0, 4000)) for path in SPEECH * 4]
    whole, ends = np.concatenate(sentences), np.cumsum(list(map(len, sentences))) / 16000
    parts = split(wav(whole))
    assert np.array_equal(np.concatenate([decoded(ref, 30) for ref in parts.values()]), whole)
    assert len(parts) == 4 and all(abs(ends - part.end).min() < 0.4 for part in parts)


@pytest.mark.parametrize("seconds", [0.01, 29.99, 30, 30.01, 61.5])
def test_sound_without_a_pause_is_cut_too(seconds):
    parts = split(wav(whole := tones(1, seconds)))
    assert all(a.end == b.start for a, b in pairwise(parts)) and (len(parts) == 1) == (seconds <= 30)
    assert np.array_equal(np.concatenate([decoded(ref, 30) for ref in parts.values()])[: len(whole)], whole)


@needs("ffmpeg")
def test_files_that_were_joined_end_to_end_are_heard_whole(tmp_path):
    (tmp_path / "a.wav").write_bytes(wav(tones(0, 4)))
    for form in ("mp3", "ogg", "mpegts"):
        one = ffmpeg("-i", tmp_path / "a.wav", "-f", form, "-")
        parts = [decoded(ref) for ref in split(one * 2, split=3).values()]
        assert 8 <= sum(map(len, parts)) / 16000 < 8.4
        lag = np.correlate(decoded(one * 2)[96000 - 800 : 104000 + 800], parts[2][:8000])
        assert lag.max() > 0.8 * parts[2][:8000] @ parts[2][:8000]  # so it is in place within 50 ms


@pytest.fixture(scope="module")
def gemma():
    return tiny.gemma4("E2B", hears=True, max_position_embeddings=4096)


def test_both_engines_answer_sound_pictures_and_text_together_as_transformers_does(gemma, engine):
    model, processor = gemma
    rows = [("a", [], [tones(1, 2)]), ("b", [picture()], []), ("c", [], []), ("", [], [tones(2, 0.5)])]
    rows.append(("d", [picture(1)], [tones(3, 1), tones(4, 0.3)]))
    generator = Generator(model, processor, engine=engine, max_new_tokens=5)
    requests = [Request(text, images=images, audios=list(map(wav, sounds))) for text, images, sounds in rows]
    for result, (text, images, sounds) in zip(generator.generate(requests), rows, strict=True):
        inputs = chat_inputs(processor, text, images, sounds=sounds)
        assert result.prompt_tokens == inputs["input_ids"].shape[1], result
        assert_greedy(model, inputs, result.token_ids)


def test_a_transcriber_answers_as_transformers_does_and_refuses_a_prompt(engine):
    model, processor = tiny.qwen3_asr()
    generator, sounds = Generator(model, processor, engine=engine, max_new_tokens=5), [tones(1, 3.3), tones(2, 0.7)]
    *results, refused = generator.generate(
        [*(Request(audio=wav(one)) for one in sounds), Request("Hi", audio=wav(tones()))]
    )
    for result, sound in zip(results, sounds, strict=True):
        assert_greedy(model, chat_inputs(processor, "", sounds=[sound]), result.token_ids)
    assert refused.status == "invalid" and "takes no prompt" in refused.error
    named = generator.generate([Request(audio=wav(tones()))], answer_prefix="language Polish<asr_text>Tak")[0]
    assert named.reasoning == "language Polish" and named.generated_text.startswith("Tak")


def test_every_form_of_a_sound_gives_the_same_answer(gemma, tmp_path):
    (tmp_path / "a.wav").write_bytes(data := wav(samples := tones()))
    text = base64.b64encode(data).decode()
    cells = [data, tmp_path / "a.wav", {"bytes": data, "path": "a.wav"}, {"array": samples, "sampling_rate": 16000}]
    parts = [
        {"type": "input_audio", "input_audio": {"data": text, "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{text}"}},
        {"type": "audio", "audio": data},
    ]
    requests = [Request("a", audio=cell) for cell in cells]
    requests += [Request(messages=[{"role": "user", "content": [one, {"type": "text", "text": "a"}]}]) for one in parts]
    first, *others = Generator(*gemma, max_new_tokens=6).generate(requests)
    assert first.token_ids and [one.token_ids for one in others] == [first.token_ids] * 6


def test_sound_that_could_not_be_heard_whole_is_refused(gemma):
    long, short = wav(tones(0, 31)), wav(tones())
    requests = [
        Request("a", audios=[short, long]),
        Request("a", audio=short[:30]),
        Request("a", audio=encoded(picture())),
    ]
    results = Generator(*gemma, max_new_tokens=1).generate(requests)
    assert [one.status for one in results] == ["invalid"] * 3 and "hears 30 s at a time" in results[0].error


def test_silence_is_not_asked_about(gemma):
    sound = wav(np.concatenate([tones(0, 0.9), np.zeros(41600), tones(1, 0.5)]))
    result = Generator(*gemma, max_new_tokens=1, split=1).generate([Request("a", audio=sound)])[0]
    unasked = [part["cause"] for part in result.parts if not part["prompt_tokens"]]
    assert [bool(part["prompt_tokens"]) for part in result.parts] == [True, False, False, True]
    assert unasked == ["blank"] * 2


@pytest.mark.parametrize("make", [tiny.text_model, tiny.qwen3_5, tiny.gemma4])
def test_a_model_that_cannot_hear_refuses_sound(make):
    result = Generator(*make()).generate([Request("a", audio=wav(tones()))])[0]
    assert (result.status, result.cause) == ("invalid", "media_unsupported") and "audio" in result.error
    with pytest.raises(BadJobError, match="--sound"):
        Generator(*make(), sound=True)


@needs("ffmpeg")
def test_with_sound_a_clip_comes_with_its_own_track_in_step(gemma, tmp_path):
    """The track starts a second after the pictures."""
    frames = [picture(seed) for seed in range(3)]
    (tmp_path / "a.mkv").write_bytes(silent := clip(frames, rate=1))
    (tmp_path / "a.wav").write_bytes(wav(sound := tones(0, 2)))
    ffmpeg("-i", tmp_path / "a.mkv", "-itsoffset", 1, "-i", tmp_path / "a.wav", "-c", "copy", tmp_path / "b.mkv")
    settings = {"max_new_tokens": 8, "fps": 1, "max_frames": 3}
    heard, no_track = Generator(*gemma, sound=True, **settings).generate(
        [Request("a", video=tmp_path / "b.mkv"), Request("a", video=silent)]
    )
    apart, ignored = Generator(*gemma, **settings).generate(
        [Request("a", video=silent, audio=wav(np.pad(sound, (16000, 0)))), Request("a", video=tmp_path / "b.mkv")]
    )
    assert heard.token_ids == apart.token_ids and heard.prompt_tokens == apart.prompt_tokens
    assert no_track.token_ids == ignored.token_ids and ignored.prompt_tokens < heard.prompt_tokens - 70


@needs("ffmpeg")
@pytest.mark.parametrize("name", ["stereo.wav", "deep.flac", "a.mp3"])
def test_a_recording_that_is_cut_off_is_refused_and_one_from_a_pipe_is_not(tmp_path, name):
    (source := tmp_path / "source.wav").write_bytes(wav(tones(0, 9)))
    data = converted(source, tmp_path / name)[0]
    with pytest.raises(InvalidRowError, match="cut off"):
        split(data[: len(data) // 3])
    assert split(ffmpeg("-i", source, "-f", name.partition(".")[2], "-"))
