"""Files as other programs save them."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import pyarrow as pa


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def zipped(content, *others, name="inner"):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for other in ("folder/", "__MACOSX/folder/._inner", *others):
            archive.writestr(other, "" if other.endswith("/") else "more")
        archive.writestr(f"folder/{name}", content)
    return buffer.getvalue()


def tarred():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("inner"))
    return buffer.getvalue()


COMPRESSORS = [gzip.compress, bz2.compress, lzma.compress, zstd, zipped]


def workbook(sheets, corner=(1, 1)):
    """An .xlsx with the rows of each sheet, from the row and the column of `corner` on."""
    import openpyxl

    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for number, row in enumerate(rows, corner[0]):
            for column, value in enumerate(row, corner[1]):
                sheet.cell(number, column, value)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()
