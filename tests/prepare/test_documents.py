"""A page reaches the model as a viewer shows it."""

import io
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageDraw
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.pdfmetrics import registerFont

from shardgen import Generator, Request
from shardgen.errors import InvalidRowError
from shardgen.media import document, splitting
from shardgen.media import pdf as pdfs
from shardgen.media.modality import Wanted
from shardgen.media.opening import MediaPolicy
from shardgen.media.pdf import Pdf
from shardgen.types.media import MediaRef
from support import tiny
from support.documents import book, edited, pdf, with_slow_page
from support.media import encoded, picture
from support.programs import needs, program


def rendered(data, page=1):
    """At one pixel a point."""
    ref, wanted = MediaRef("image", data, page=page), Wanted(page_size=lambda *size: tuple(map(round, size)))
    return np.asarray(document.decode(ref, MediaPolicy(None), wanted, 0), int)


def form(value):
    return pdf(lambda canvas: canvas.acroForm.textfield(value, name="a", x=20, y=300, width=200, fontSize=24))


def japanese(canvas):
    registerFont(UnicodeCIDFont("HeiseiMin-W3"))  # which is named in the file, and not embedded
    canvas.setFont("HeiseiMin-W3", 90)
    canvas.drawString(20, 200, "日本語")


@pytest.fixture(scope="module")
def generator():
    return Generator(*tiny.qwen3_5(max_position_embeddings=4096), max_new_tokens=2)


def asked(generator, data, **settings):
    return generator.generate([Request("read", document=data)], **settings)[0]


@needs("pdftoppm")
@pytest.mark.parametrize(
    "data",
    [
        book(1),
        form("Ada Lovelace"),
        edited(book(1), lambda writer: writer.pages[0].rotate(90)),
        edited(form("Ada Lovelace"), lambda writer: writer.pages[0].rotate(270)),
        pdf("cropped", cropBox=(10, 100, 210, 390)),
    ],
)
def test_a_page_looks_as_in_poppler(data):
    command = [program("pdftoppm"), "-r", "72", "-cropbox", "-"]
    theirs = Image.open(io.BytesIO(subprocess.check_output(command, input=data)))
    ours = Image.fromarray(rendered(data).astype(np.uint8))
    # The two smooth their letters differently, so blocks of pixels are compared.
    assert ours.size == theirs.size and abs(np.asarray(ours.reduce(10), int) - theirs.reduce(10)).max() < 48


def test_what_was_typed_into_a_form_is_shown_even_if_the_file_has_no_drawing_of_it():
    def forget(writer):
        del writer.pages[0]["/Annots"][0].get_object()["/AP"]

    ink = [(rendered(data)[60:100, 25:215].max(2) < 100).sum() for data in (form(""), edited(form("Ada"), forget))]
    assert ink[1] > ink[0] + 50


@needs("fc-list")
def test_a_font_that_is_not_embedded_comes_from_the_system():
    assert (rendered(pdf(japanese)) < 100).mean() > 0.02


def test_colours_keep_their_channels():
    page = rendered(pdf(lambda canvas: [canvas.setFillColorRGB(1, 0.5, 0), canvas.rect(0, 0, 99, 99, fill=True)]))
    assert abs(page[-50, 50] - (255, 128, 0)).max() <= 1


def scan(mark):
    paper = Image.fromarray(np.random.default_rng(0).normal(232, 5, (1600, 1200)).clip(0, 255).astype(np.uint8))
    ImageDraw.Draw(paper).text((600, 1500), mark, 40, font_size=36)
    return pdf(lambda canvas: canvas.drawImage(ImageReader(io.BytesIO(encoded(paper, "JPEG"))), 0, 0, 300, 400))


def test_a_blank_page_is_not_asked_about_but_a_lone_page_number_is(generator):
    def faint(canvas):
        canvas.setFillGray(0.75)
        canvas.drawString(20, 200, "in pencil")

    statuses = [asked(generator, data).status for data in (pdf(None), scan(""), scan("7"), pdf(faint))]
    assert [status == "skipped" for status in statuses] == [True, True, False, False]


@pytest.mark.parametrize("size", [(100, 140), (612, 792), (5000, 7000)])
@pytest.mark.parametrize("tokens", [200, 900])
def test_a_page_of_any_size_uses_the_tokens_that_are_allowed(size, tokens):
    model, processor = tiny.qwen3_5(max_position_embeddings=4096)
    processor.image_processor.size = type(processor.image_processor.size)(shortest_edge=1024, longest_edge=2**24)
    result = asked(Generator(model, processor, max_image_tokens=tokens, max_new_tokens=1), pdf("a", size=size))
    assert 0.85 * tokens < result.prompt_tokens - 23 <= tokens


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pdf("secret", encrypt="password"), "encrypted, and needs a password"),
        (book(3)[:700], "damaged, cut off"),
        (b"<!DOCTYPE html><html>Not found</html>", "HTML"),
        (b"", "empty"),
        (pdf("wide", size=(20_000, 400)), "14,400"),
    ],
)
def test_a_file_that_cannot_be_shown_is_invalid_with_the_cause(generator, data, cause):
    result = asked(generator, data)
    assert result.status == "invalid" and cause in result.error


def test_a_file_that_any_viewer_opens_is_read(generator):
    only_owner = edited(book(2), lambda writer: writer.encrypt("", "owner"))
    expected = asked(generator, book(2)).parts
    assert [asked(generator, data).parts for data in (only_owner, b"HTTP junk\r\n" + book(2))] == [expected] * 2


def test_too_many_pages_are_refused_before_any_is_rendered(generator, monkeypatch):
    monkeypatch.setattr(splitting, "MAX_PARTS", 4)
    monkeypatch.delattr(Pdf, "render")
    result = asked(generator, book(5))
    assert (result.status, result.cause) == ("invalid", "too_large") and "5 pages" in result.error


def test_a_page_that_hangs_costs_only_itself(generator, monkeypatch):
    monkeypatch.setattr(pdfs, "MAX_PAGE_S", 0.5)
    result, expected = asked(generator, with_slow_page(book(3), 2)), asked(generator, book(3))
    assert result.status == "invalid" and result.error.startswith("page 2: ") and "over 0.5 s" in result.error
    assert result.parts[::2] == expected.parts[::2]


def test_a_renderer_that_was_killed_for_anothers_fault_costs_nothing():
    expected = rendered(book(1))
    for process in pdfs._idle:
        process._process.kill()
    assert len(pdfs._idle) and (rendered(book(1)) == expected).all()


def test_threads_render_side_by_side():
    work = [(data, page) for data in (book(6), book(6, "other")) for page in range(1, 7)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda pair: rendered(*pair), work))
    assert all((page == rendered(*pair)).all() for page, pair in zip(together, work, strict=True))


def test_a_page_past_the_end_is_an_error():
    with pytest.raises(InvalidRowError, match="damaged"):
        rendered(book(1), 2)


def test_a_tiffs_pages_are_parts_and_each_is_the_picture_that_it_would_be_alone(generator):
    pages = [picture(seed, (64 + 32 * seed, 64)) for seed in range(3)]
    tiff = encoded(pages[0], "TIFF", save_all=True, append_images=pages[1:])
    alone = [one.token_ids for one in generator.generate([Request("read", image=page) for page in pages])]
    for request in (Request("read", image=tiff), Request("read", document=tiff)):
        assert [part["token_ids"] for part in generator.generate([request])[0].parts] == alone
    assert generator.generate([Request("read", image=encoded(pages[0], "TIFF"))])[0].parts is None
