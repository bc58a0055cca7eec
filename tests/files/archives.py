"""What the tests of archives share."""

import io
import json
import zipfile

RAN = []


def note():
    RAN.append(True)


class Noted:
    """Loading one shows that the payload's code ran."""

    def __reduce__(self):
        return note, ()


def rewritten(path, **fields):
    """An archive as another zip tool would write it, with some fields of its manifest changed."""
    file = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(file, "w") as new:
        new.comment = old.comment
        new.writestr("manifest.json", json.dumps(json.loads(old.read("manifest.json")) | fields))
        for name in old.namelist()[1:]:
            new.writestr(name, old.read(name))
    file.seek(0)
    return file
