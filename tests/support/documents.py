"""PDFs written with ReportLab, and changed with pypdf."""

import io

from pypdf import PdfReader, PdfWriter
from pypdf.generic import DecodedStreamObject, NameObject
from reportlab.pdfgen.canvas import Canvas

SIZE = 300, 400


def pdf(*pages, size=SIZE, **options):
    """Each page is a text, which also sets the shade of a box on it, or a function that draws. None is blank."""
    canvas = Canvas(buffer := io.BytesIO(), size, invariant=True, **options)
    for page in pages:
        if callable(page):
            page(canvas)
        elif page:
            for number, line in enumerate(page.split("\n")):
                canvas.drawString(20, size[1] - 30 - 16 * number, line)
            code = sum(place * letter for place, letter in enumerate(page.encode(), 1))
            canvas.setFillColorRGB(*(code * factor % 101 / 120 for factor in (37, 53, 71)))
            canvas.rect(20, 20, 200, 250, fill=True)
        canvas.showPage()
    canvas.save()
    return buffer.getvalue()


def book(pages, tag="page"):
    return pdf(*(f"{tag} {number}" for number in range(1, pages + 1)))


def edited(data, change):
    change(writer := PdfWriter(clone_from=PdfReader(io.BytesIO(data))))
    writer.write(buffer := io.BytesIO())
    return buffer.getvalue()


def with_slow_page(data, number):
    """That page paints itself over with a transparent shape a million times, which would take many minutes."""

    def change(writer):
        (stream := DecodedStreamObject()).set_data(b"0 0 m 300 9 l 290 400 l 5 390 l f\n" * 10**6)
        writer.pages[number - 1][NameObject("/Contents")] = writer._add_object(stream.flate_encode())

    return edited(data, change)
