"""The installed jaxpt as a wheel again, so that a host needs neither its source nor a login."""

import base64
import hashlib
import importlib.metadata
import io
import zipfile

_METADATA = ("METADATA", "WHEEL", "entry_points.txt")


def name() -> str:
    return f"jaxpt-{importlib.metadata.version('jaxpt')}-py3-none-any.whl"


def content() -> bytes:
    package = importlib.metadata.distribution("jaxpt")
    info = f"jaxpt-{package.version}.dist-info"
    own = [
        file.as_posix()
        for file in package.files or ()
        if file.parts[0] == "jaxpt" and "__pycache__" not in file.parts
    ]
    result, record = io.BytesIO(), ""
    with zipfile.ZipFile(result, "w") as archive:
        for file in (*own, *(f"{info}/{one}" for one in _METADATA)):
            with open(str(package.locate_file(file)), "rb") as source:
                archive.writestr(file, data := source.read())
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
            record += f"{file},sha256={digest.decode()},{len(data)}\n"
        archive.writestr(f"{info}/RECORD", f"{record}{info}/RECORD,,\n")
    return result.getvalue()
